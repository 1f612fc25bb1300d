"""Programs that do something the dispatcher does not see. Each is recorded rightly or refused."""

import concurrent.futures
import copy
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.jit._script import script  # Newer versions of torch have it only here.
from torch.utils.checkpoint import checkpoint

from fxx.export import InputError
from helpers import Call, Stateful, assert_same, check, export, input_grad, operators, refusal

X = torch.tensor([1.0, -2.0, 3.0])


def in_thread(fn):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(fn).result()


class TestNoOps:
    def test_contiguous_is_recorded_even_if_the_example_is_contiguous(self):
        program = export(lambda x: x.contiguous().view(-1), torch.randn(2, 3))
        assert operators(program) == ["contiguous", "view"]
        transposed = torch.randn(3, 2).t()
        assert_same(program.module()(transposed), transposed.reshape(-1))

    def test_writing_to_an_uncopied_result_fixes_the_strides(self):
        def fn(x):
            x.contiguous().add_(1)
            return x * 2

        module = check(fn, torch.randn(2, 3)).module()
        with pytest.raises(InputError, match="strides"):
            module(torch.randn(3, 2).t())

    def test_layout_that_the_model_looked_at_is_checked(self):
        module = check(lambda x: x * (2 if x.is_contiguous() else 3), torch.randn(2, 3)).module()
        assert_same(module(torch.ones(4, 3)[2:]), torch.full((2, 3), 2.0))
        with pytest.raises(RuntimeError, match=r"(?s)strides.*x\.is_contiguous\(\)"):
            module(torch.randn(3, 2).t())

    def test_storage_offset_that_the_model_looked_at_is_checked(self):
        module = check(lambda x: x + x.storage_offset(), X).module()
        with pytest.raises(RuntimeError, match="storage offset"):
            module(torch.ones(4)[1:])

    def test_slice_that_covers_the_example_is_guarded_by_size(self):
        module = check(lambda x: x[:, :100] * 2, torch.randn(2, 50)).module()
        with pytest.raises(InputError, match="shape"):
            module(torch.randn(2, 150))


class TestStaleConstants:
    def test_data_follows_inputs_and_parameters(self):
        model = Stateful(lambda self, x: x.data * self.w.data)
        program = check(model, X)
        assert operators(program) == ["data", "data", "mul.Tensor"]
        module = program.module()
        module.load_state_dict({"w": torch.full((3,), 2.0)})
        assert_same(module(X), X * 2)
        assert not module(X).requires_grad

    @pytest.mark.parametrize(
        "convert",
        [torch.from_dlpack, np.from_dlpack, lambda x: torch.from_dlpack(torch.to_dlpack(x))],
    )
    def test_dlpack_is_refused(self, convert):
        refusal(lambda x: convert(x) * 2, X, match="DLPack needs the data")

    def test_tensor_from_foreign_memory_is_refused(self):
        array = np.ones(3, np.float32)
        refusal(lambda x: x * torch.from_dlpack(array), X, match="cannot see how")

    def test_result_of_another_thread_is_refused(self):
        refusal(lambda x: x + in_thread(lambda: torch.randn(3)), X, match="cannot see how")

    def test_another_thread_cannot_use_the_inputs_or_the_parameters(self):
        refusal(lambda x: in_thread(lambda: x * 2), X, match="another thread")
        refusal(Stateful(lambda self, x: x + in_thread(self.w.exp)), X, match="another thread")

    def test_outer_tensor_is_a_constant_that_is_not_copied(self):
        scale = torch.ones(3)
        program = check(lambda x: x * scale, X)
        assert program.graph_signature.lifted_tensor_constants == ("lifted_tensor_0",)
        scale.fill_(5)
        assert_same(program.module()(X), X * 5)

    def test_parameter_reached_through_a_closure_is_still_the_parameter(self):
        model = Stateful(lambda self, x: x * weight)
        weight = model.w
        assert export(model, X).graph.find_nodes(op="call_function")[0].args[1].name == "p_w"


class TestBypasses:
    def test_tolist(self):
        program = check(lambda x: x * sum(x.tolist()[1]), torch.randn(2, 2))
        assert operators(program).count("item") == 4

    @pytest.mark.parametrize(
        "read",
        [
            lambda x: x.numpy(),
            np.asarray,
            lambda x: x.data_ptr(),
            lambda x: x.untyped_storage(),
            lambda x: x.apply_(abs),
        ],
    )
    def test_reading_memory_is_refused(self, read):
        refusal(lambda x: (read(x), x)[1], X, match="needs the data of a tensor")
        refusal(Stateful(lambda self, x: (read(self.b), x)[1], b=X), X, match="needs the data")

    def test_assigning_data(self):
        def fn(self, x):
            self.w.data = self.w.data * 0.5 + x
            return self.w * x

        model = Stateful(fn)
        before = model.w.clone()
        assert "set_data" in operators(export(model, X))
        assert_same(model.w, before)
        check(model, X)

    def test_reading_grad(self):
        model = Stateful(lambda self, x: x if self.w.grad is None else x + self.w.grad)
        without = export(model, X).module()
        assert_same(without(X), X)
        model.w.grad = torch.ones(3)
        program = export(model, X)
        assert operators(program) == ["fxx.grad", "fxx.grad", "add.Tensor"]
        model.w.grad = torch.full((3,), 7.0)
        assert_same(program.module()(X), X + 7)
        with pytest.raises(RuntimeError, match=r"had no \.grad"):
            without(X)

    def test_assigning_grad(self):
        def fn(self, x):
            self.w.grad = x * 2
            return x

        model = Stateful(fn)
        module = export(model, X).module()
        assert model.w.grad is None
        module(X + 1)
        assert_same(model.w.grad, (X + 1) * 2)

    @pytest.mark.parametrize("spelling", ["method", "attribute"])
    def test_requires_grad(self, spelling):
        def fn(x):
            y = x.detach()
            y.requires_grad_() if spelling == "method" else setattr(y, "requires_grad", True)
            return y * 2

        program = check(fn, X)
        assert "requires_grad_" in operators(program)
        assert program.module()(X).requires_grad

    def test_freezing_a_parameter_happens_on_the_call_and_not_on_export(self):
        model = Stateful(lambda self, x: self.w.requires_grad_(False) * x)
        module = export(model, X).module()
        assert model.w.requires_grad
        assert not module(X).requires_grad

    def test_manual_seed(self):
        def fn(x):
            torch.manual_seed(7)
            return x + torch.randn(3)

        state = torch.get_rng_state()
        program = export(fn, X)
        assert_same(torch.get_rng_state(), state)
        assert operators(program) == ["fxx.manual_seed", "randn", "add.Tensor"]
        for _ in range(2):
            torch.rand(1)
            assert_same(program.module()(X), fn(X))

    def test_generator_seeded_in_forward(self):
        check(lambda x: x + torch.randn(3, generator=torch.Generator().manual_seed(2**63 + 1)), X)

    def test_generator_of_the_model_goes_on(self):
        generator = torch.Generator().manual_seed(1)
        module = export(lambda x: x + torch.randn(3, generator=generator), X).module()
        twin = torch.Generator().manual_seed(1)
        for _ in range(2):
            assert_same(module(X), X + torch.randn(3, generator=twin))

    def test_fresh_generator_without_a_seed_is_refused(self):
        refusal(lambda x: x + torch.rand(3, generator=torch.Generator()), X, match="made anew")

    def test_forked_random_state(self):
        def fn(x):
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(1)
                return x + torch.rand(3)

        module, state = check(fn, X).module(), torch.get_rng_state()
        module(X)
        assert_same(torch.get_rng_state(), state)

    def test_randomness_stays_in_the_graph(self):
        model = nn.Dropout(0.5)
        module = export(model, torch.ones(64)).module()
        results = []
        for fn in (module, model):
            torch.manual_seed(3)
            results.append([fn(torch.ones(64)) for _ in range(2)])
        assert_same(*results)
        assert not torch.equal(*results[0])

    @pytest.mark.parametrize(
        "fn",
        [
            lambda x: torch.tensor([x[0], x[1]]),
            lambda x: torch.as_tensor([[x[0], 1], [0.1, x.argmax()]]),
            lambda x: torch.tensor([x[0], 0.1], dtype=torch.float64),
            lambda x: torch.tensor([x.argmax(), 2]),
            lambda x: torch.tensor(x.sum().item()),
            lambda x: torch.tensor(x.tolist()[::-1]),
            lambda x: x.new_tensor([x[2], 4]),
        ],
    )
    def test_tensor_made_of_tensors(self, fn):
        assert not check(fn, X).constants

    def test_legacy_constructors_and_types(self):
        def fn(x):
            assert isinstance(x, torch.FloatTensor)
            assert x.type() == "torch.FloatTensor"
            return x.new_tensor([1, 2, 3]) + x.new(3).fill_(2) + x.type(torch.DoubleTensor)

        check(fn, X)

    def test_changing_the_default_dtype_is_refused(self):
        def fn(x):
            torch.set_default_dtype(torch.float64)
            try:
                return x + torch.ones(3)
            finally:
                torch.set_default_dtype(torch.float32)

        refusal(fn, X, match="default dtype")

    def test_backward_in_forward_is_refused(self):
        refusal(Stateful(lambda self, x: (self.w * x).sum().backward()), X, match="'backward'")

    def test_autocast_of_an_exported_module_is_exported_again(self):
        def fn(x):
            with torch.autocast("cpu", torch.bfloat16):
                return x @ x

        x = torch.randn(2, 2)
        assert_same(export(export(fn, x).module(), x).module()(-x), fn(-x))


class TestLiterals:
    @pytest.mark.parametrize(
        "make",
        [
            lambda: torch.tensor([0.0, 1.0, 2.0]),
            lambda: torch.from_numpy(np.zeros(3, np.float32)),
            lambda: torch.Tensor([1, 2, 3]),
        ],
    )
    def test_mutated_literal_starts_afresh(self, make):
        assert operators(check(lambda x: make().add_(x), X))[0] == "lift_fresh_copy"

    def test_reused_numpy_buffer(self):
        def fn(x):
            scratch = np.ones(3, np.float32)
            first = x * torch.from_numpy(scratch)
            scratch[:] = 5
            return first + torch.from_numpy(scratch)

        check(fn, X)

    def test_item_assignment(self):
        def fn(x):
            y = x.clone()
            y[0] = 5
            y[1:] += 1
            y[y > 0] = 0.5
            return y

        check(fn, X)

    @pytest.mark.parametrize("dtype", [torch.float16, torch.int8, torch.bool])
    @pytest.mark.parametrize("number", [2, 0.5, True, 1j])
    def test_python_numbers_stay_numbers(self, dtype, number):
        program = check(lambda x: x.sum(dtype=dtype) * number, X)
        argument = program.graph.find_nodes(op="call_function")[-1].args[1]
        assert (argument, type(argument)) == (number, type(number))


class Round(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, steps=4):
        return (x * steps).round() / steps

    @staticmethod
    def backward(ctx, grad):
        return grad * 3, None


round_alias = Round.apply


class TestAutogradFunction:
    @pytest.mark.parametrize("apply", [lambda x: Round.apply(x, 2), lambda x: round_alias(x, 8)])
    def test_is_one_node_and_keeps_its_backward(self, apply):
        program = check(lambda x: apply(x) + x.sin(), X)
        assert operators(program) == ["apply", "sin", "add.Tensor"]
        assert_same(input_grad(program.module(), X), 3 + X.cos())

    def test_several_results_and_odd_arguments(self):
        class Split(torch.autograd.Function):
            @staticmethod
            def forward(x, options, parts):
                return x * options["gain"], None, parts[0] - parts[1], x

            @staticmethod
            def setup_context(ctx, inputs, output):
                pass

        check(lambda x: Split.apply(x, {"gain": 2}, [x.cos(), x.sin()]), X)

    def test_in_place(self):
        class Bump(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.mark_dirty(x)
                return x.add_(1)

        check(lambda x: Bump.apply(x) * x, X)

    def test_overridden_apply_runs_once(self):
        class Doubled(Round):
            @classmethod
            def apply(cls, x):
                return super().apply(x * 2, 4)

        check(lambda x: Doubled.apply(x), X)

    def test_hidden_input_is_refused(self):
        def fn(x):
            class Sneaky(torch.autograd.Function):
                @staticmethod
                def forward(ctx, y):
                    return y + x

            return Sneaky.apply(x * 2)

        refusal(fn, X, match="Sneaky.apply uses a tensor that is not among its arguments")

    @pytest.mark.parametrize("reentrant", [True, False])
    def test_checkpoint(self, reentrant):
        model = Stateful(
            lambda self, x: checkpoint(lambda y: (y * self.w).sin(), x, use_reentrant=reentrant)
        )
        program = export(model, X.clone().requires_grad_())
        assert operators(program)[-2:] == ["mul.Tensor", "sin"]
        assert_same(input_grad(program.module(), X), (X * model.w).cos().detach() * model.w)

    def test_tensor_hook(self):
        def fn(x):
            y = x * 2
            y.register_hook(lambda grad: -grad)
            return y.sin()

        module = export(fn, X.clone().requires_grad_()).module()
        assert_same(input_grad(module, X + 1), input_grad(fn, X + 1))

    def test_backward_hook_of_a_module_is_refused(self):
        model = nn.Sequential(nn.Linear(3, 3))
        model[0].register_full_backward_hook(lambda *_: None)
        refusal(model, X, match="'0' has a backward hook")


@pytest.mark.filterwarnings("ignore:.*torch.jit")
class TestTorchScript:
    @pytest.mark.parametrize("warm", [False, True])
    def test_function_is_captured_through(self, warm):
        @script
        def scaled(x: torch.Tensor, gain: float = 2.0):
            return (x.view(x.size(0), -1).tanh() * x.size(0) + gain).sigmoid()

        for _ in range(5 if warm else 0):
            scaled(X.clone().requires_grad_())
        program = export(lambda x: scaled(x, gain=3.0), X.clone().requires_grad_())
        assert operators(program) == ["view", "tanh", "mul.Scalar", "add.Scalar", "sigmoid"]

        def eager(x):
            return (x.view(3, -1).tanh() * 3 + 3.0).sigmoid()

        assert_same(program.module()(X + 1), eager(X + 1))
        assert_same(input_grad(program.module(), X), input_grad(eager, X))

    def test_scripted_submodule(self):
        model = nn.Sequential(script(nn.Linear(3, 3)), nn.Tanh())
        program = check(model, X)
        assert operators(program) == ["linear", "tanh"]
        assert program.graph_signature.parameters == ("0.weight", "0.bias")
        assert not program.constants

    def test_branch_on_data_is_refused(self):
        @script
        def sign(x):
            return x if bool(x.sum() > 0) else -x

        refusal(sign, X, match="branch depends")


class TestModes:
    @pytest.mark.parametrize("exported_with_grad", [True, False])
    @pytest.mark.parametrize(
        "block", [torch.no_grad, torch.inference_mode, lambda: torch.set_grad_enabled(False)]
    )
    def test_block_without_grad(self, block, exported_with_grad):
        def fn(x):
            with block():
                scale = x.abs().amax()
            return x / scale.clone()

        with torch.set_grad_enabled(exported_with_grad):
            program = export(fn, X)
        assert operators(program)[:4] == [
            "fxx.enter_grad_mode",
            "abs",
            "amax",
            "fxx.exit_grad_mode",
        ]
        assert_same(input_grad(program.module(), X), input_grad(fn, X))
        with torch.no_grad():
            assert not program.module()(X.clone().requires_grad_()).requires_grad

    def test_enable_grad(self):
        module = export(Stateful(torch.enable_grad()(lambda self, x: self.w * x)), X).module()
        with torch.no_grad():
            assert module(X).requires_grad
            assert not torch.is_grad_enabled()

    def test_unannounced_change(self):
        def fn(x):
            torch._C._set_grad_enabled(False)
            y = x.exp()
            torch._C._set_grad_enabled(True)
            return y * x

        assert_same(input_grad(export(fn, X).module(), X), X.exp())

    def test_autocast_block(self):
        def fn(x):
            with torch.autocast("cpu", torch.float16):
                low = x @ x
                with torch.autocast("cpu", enabled=False):
                    full = x @ x
            return low, full, x @ x

        program = check(fn, torch.randn(3, 3))
        dtypes = [node.meta["val"].dtype for node in program.graph.output_node().args[0]]
        assert dtypes == [torch.float16, torch.float32, torch.float32]
        assert torch.get_autocast_dtype("cpu") == torch.bfloat16

    def test_autocast_block_sees_new_weights(self):
        model = Stateful(torch.autocast("cpu")(lambda self, x: nn.functional.linear(x, self.w)))
        model.w = nn.Parameter(torch.randn(3, 3))
        module = export(model, X).module()
        for _ in range(2):
            assert_same(module(X), model(X))
            with torch.no_grad():
                model.w.mul_(2)

    def test_caller_may_use_autocast_unless_the_model_looks_at_dtypes(self):
        plain = nn.Linear(3, 3)
        looking = Call(lambda x: torch.ones(3, dtype=(x @ torch.eye(3)).dtype))
        plain_module, looking_module = export(plain, X).module(), export(looking, X).module()
        with torch.autocast("cpu"):
            assert_same(plain_module(X), plain(X))
            with pytest.raises(InputError, match="autocast"):
                looking_module(X)

    def test_autocast_cache_keeps_no_fake_tensor(self):
        model = nn.Linear(3, 3)
        with torch.autocast("cpu"):
            before = model(X)
            module = export(model, X).module()
            assert_same(model(X), before)
            assert_same(module(X), before)

    def test_failure_inside_a_block_restores_the_modes(self):
        def fn(x, index):
            with torch.no_grad(), torch.autocast("cpu"):
                return x[index]

        module = export(fn, X, torch.tensor([0])).module()
        with pytest.raises(IndexError):
            module(X, torch.tensor([9]))
        assert torch.is_grad_enabled()
        assert not torch.is_autocast_enabled("cpu")

    def test_export_in_inference_mode_gives_a_trainable_module(self):
        model = Stateful(lambda self, x: (x * self.w + 1) * 2.5)
        with torch.inference_mode():
            module = export(model, X).module()
        assert_same(input_grad(module, X), input_grad(model, X))


def test_transformer_encoder_takes_the_ordinary_path():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = nn.TransformerEncoder(layer, 2).eval()
    x, padding = torch.randn(2, 4, 8), torch.tensor([[False] * 4, [False, False, True, True]])
    with torch.no_grad():
        program = export(model, x, src_key_padding_mask=padding)
    assert operators(program).count("scaled_dot_product_attention") == 2
    assert torch.backends.mha.get_fastpath_enabled()
    x, padding = torch.randn(2, 4, 8), padding.flip(0)
    expected = model(x, src_key_padding_mask=padding)
    assert_same(program.module()(x, src_key_padding_mask=padding), expected)


def test_compiler_flags_hold_only_during_export():
    def fn(x):
        return x + torch.compiler.is_compiling() + 2 * torch.compiler.is_exporting()

    assert_same(export(fn, X).module()(X), X + 3)
    assert_same(fn(X), X)


@pytest.mark.parametrize(
    "fn",
    [
        torch.vmap(lambda row: row.dot(row.flip(0)) * row.contiguous()),
        torch.func.grad(lambda x: (x.sin() @ x).sum()),
        torch.vmap(torch.func.grad(lambda row: row.softmax(0)[0])),
        lambda x: torch.func.jvp(torch.sin, (x,), (torch.ones_like(x),)),
    ],
)
def test_function_transforms(fn):
    assert operators(check(fn, torch.randn(3, 3)))


def test_escaped_fake_tensor_raises_when_touched():
    kept = []
    export(lambda x: kept.append(x * 2) or x, X)
    for touch in (lambda t: t + 1, torch.Tensor.tolist, torch.Tensor.numpy, repr, copy.deepcopy):
        with pytest.raises(RuntimeError, match="has no data"):
            touch(kept[0])
    refusal(lambda x: x + kept[0], X, match="earlier export")


def test_other_threads_work_as_usual_during_an_export():
    results = []

    def elsewhere():
        with torch.no_grad():
            results.append(torch.tensor([X[0], X[1]]).contiguous().numpy().tolist())

    def fn(x):
        thread = threading.Thread(target=elsewhere)
        thread.start()
        thread.join()
        return x.relu()

    assert operators(export(fn, X)) == ["relu"]
    assert results == [[1.0, -2.0]]

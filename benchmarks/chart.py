"""Draws docs/benchmarks.png from the table of lowered modules in docs/benchmarks.md."""

from __future__ import annotations

from pathlib import Path

from matplotlib.figure import Figure

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
COLOURS = {"fxx": "#0b6bcb", "TorchScript": "#9aa5b1", "Inductor": "#e8913a"}


def one_thread_times() -> dict[str, dict[str, float]]:
    """For each model, the milliseconds of each tool that ran it."""
    section = PAGE.read_text().partition("## Lowered modules")[2]
    table = section.partition("| Model |")[2].partition("\n\n")[0]
    heading, _, *rows = (line.strip("| ").split("|") for line in f"|Model|{table}".splitlines())
    tools = [cell.strip() for cell in heading[1:5]]
    return {
        row[0].strip(): {
            tool: float(cell) for tool, cell in zip(tools, row[1:5], strict=True) if cell.strip()
        }
        for row in rows
    }


def main() -> None:
    times = one_thread_times()
    figure = Figure(figsize=(10, 3.6), dpi=110, layout="constrained")
    axes = figure.add_subplot()
    for place, (tool, colour) in enumerate(COLOURS.items(), start=-1):
        speeds = {
            i: row["Eager"] / row[tool] for i, row in enumerate(times.values()) if tool in row
        }
        places = [i + place * 0.28 for i in speeds]
        axes.bar(places, list(speeds.values()), 0.28, label=tool, color=colour)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(times)), list(times), rotation=35, ha="right")
    axes.set(ylabel="Times as fast as eager", title="Inference on one thread")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(PAGE.with_suffix(".png"))


if __name__ == "__main__":
    main()

// The layouts are those of PKWARE's APPNOTE.TXT, section 4.3.
#include "fxx/archive/zip.h"

#include <zlib.h>

#include <algorithm>
#include <ranges>

#include "fxx/archive/schema.h"
#include "fxx/interpreter/storage.h"

namespace fxx::archive {
namespace {

constexpr uint64_t kStored = 0;
constexpr uint64_t kDeflated = 8;
/// A piece of a record is still in the cache when its checksum is taken.
constexpr size_t kPiece = size_t{1} << 18;

void require_sound(bool holds) {
  if (!holds) throw Error("it is truncated, or its directory is damaged");
}

/// Little-endian fields, one after another.
class Fields {
 public:
  explicit Fields(std::string_view bytes) : rest_(bytes) {}

  bool empty() const { return rest_.empty(); }
  std::string_view bytes(size_t count) {
    require_sound(count <= rest_.size());
    return std::exchange(rest_, rest_.substr(count)).substr(0, count);
  }
  Fields& skip(size_t count) {
    bytes(count);
    return *this;
  }
  Fields& expect(std::string_view signature) {
    require_sound(bytes(signature.size()) == signature);
    return *this;
  }
  uint64_t number(size_t width) {
    uint64_t value = 0;
    for (const char byte : std::views::reverse(bytes(width)))
      value = (value << 8) | static_cast<uint8_t>(byte);
    return value;
  }

 private:
  std::string_view rest_;
};

std::string bytes_at(const Source& source, uint64_t offset, uint64_t count) {
  require_sound(count <= source.size);
  std::string bytes(count, '\0');
  source.read(offset, bytes);
  return bytes;
}

std::string read_directory(const Source& source) {
  constexpr size_t kLocator = 20;
  constexpr size_t kEnd = 22;
  constexpr size_t kEnd64 = 56;
  const uint64_t length = std::min<uint64_t>(source.size, kLocator + kEnd + UINT16_MAX);
  const std::string last = bytes_at(source, source.size - length, length);
  const std::string_view tail = last;
  const size_t end = tail.rfind("PK\5\6", length - kEnd);  // A comment may follow it.
  require_sound(end != std::string::npos);

  const bool is_zip64 = end >= kLocator && tail.substr(end - kLocator).starts_with("PK\6\7");
  const std::string record =
      is_zip64 ? bytes_at(source, Fields(tail.substr(end - kLocator)).skip(8).number(8), kEnd64)
               : last.substr(end);
  Fields fields(record);
  fields.expect(is_zip64 ? "PK\6\6" : "PK\5\6").skip(is_zip64 ? 36 : 8);
  const uint64_t size = fields.number(is_zip64 ? 8 : 4);
  return bytes_at(source, fields.number(is_zip64 ? 8 : 4), size);
}

/// The offset in the result is still that of the entry's local header.
std::pair<std::string, Zip::Entry> read_entry(Fields& directory) {
  Zip::Entry entry{};
  entry.is_encrypted = (directory.expect("PK\1\2").skip(4).number(2) & 1) != 0;
  entry.method = directory.number(2);
  entry.checksum = directory.skip(4).number(4);
  entry.stored_size = directory.number(4);
  entry.size = directory.number(4);
  const uint64_t name_length = directory.number(2);
  const uint64_t extras_length = directory.number(2);
  const uint64_t comment_length = directory.number(2);
  entry.offset = directory.skip(8).number(4);
  const std::string_view name = directory.bytes(name_length);
  for (Fields extras(directory.bytes(extras_length)); !extras.empty();) {
    const bool is_zip64 = extras.number(2) == 1;
    Fields extra(extras.bytes(extras.number(2)));
    for (uint64_t* number : {&entry.size, &entry.stored_size, &entry.offset}) {
      if (is_zip64 && *number == UINT32_MAX) *number = extra.number(8);
    }
  }
  directory.skip(comment_length);
  return {std::string(name), entry};
}

/// No checksum covers a name, but each stands in the file twice.
uint64_t skip_local_header(const Source& source, uint64_t offset, std::string_view name) {
  constexpr size_t kHeader = 30;
  const std::string header = bytes_at(source, offset, kHeader + name.size());
  Fields fields(header);
  const uint64_t name_length = fields.expect("PK\3\4").skip(22).number(2);
  const uint64_t extras_length = fields.number(2);
  require_sound(fields.bytes(name_length) == name);
  return offset + header.size() + extras_length;
}

Bytef* zlib_bytes(char* data) { return reinterpret_cast<Bytef*>(data); }

/// Unpacks one record, a piece at a time.
class Inflater {
 public:
  Inflater(const Source& source, const Zip::Entry& entry)
      : source_(source), next_(entry.offset), end_(entry.offset + entry.stored_size) {
    if (inflateInit2(&stream_, -MAX_WBITS) != Z_OK) throw std::bad_alloc();
  }
  Inflater(const Inflater&) = delete;
  Inflater& operator=(const Inflater&) = delete;
  ~Inflater() { inflateEnd(&stream_); }

  /// False if the data does not fill `into`.
  bool read(std::span<char> into) {
    stream_.next_out = zlib_bytes(into.data());
    stream_.avail_out = into.size();
    for (int status = Z_OK; status == Z_OK && stream_.avail_out > 0;) {
      if (stream_.avail_in == 0) refill();
      status = inflate(&stream_, Z_NO_FLUSH);
    }
    return stream_.avail_out == 0;
  }

 private:
  void refill() {
    input_ = bytes_at(source_, next_, std::min<uint64_t>(kPiece, end_ - next_));
    next_ += input_.size();
    stream_.next_in = zlib_bytes(input_.data());
    stream_.avail_in = input_.size();
  }

  const Source& source_;
  uint64_t next_;
  uint64_t end_;
  std::string input_;
  z_stream stream_{};
};

c10::Storage part_of(const c10::Storage& whole, uint64_t offset, uint64_t size) {
  const auto release = [](void* owner) { delete static_cast<c10::Storage*>(owner); };
  return {c10::Storage::use_byte_size_t(), size,
          c10::DataPtr(static_cast<char*>(whole.mutable_data()) + offset, new c10::Storage(whole),
                       release, c10::kCPU)};
}

}  // namespace

Zip::Zip(const Source& source)
    : source_(source), allowance_(std::max(kMaxJsonBytes, source.size * kMaxInflation)) {
  if (source.size == 0) throw Error("it is empty");
  if (source.size < 2 || bytes_at(source, 0, 2) != "PK")
    throw Error("it is not a zip file, as a .pt2 archive is");
  const std::string directory = read_directory(source);
  std::vector<std::pair<std::string, Entry>> listed;
  for (Fields fields(directory); !fields.empty();) listed.push_back(read_entry(fields));
  std::ranges::sort(listed, {}, [](const auto& item) { return item.second.offset; });

  uint64_t end = 0;
  for (auto& [name, entry] : listed) {
    require_sound(entry.offset >= end && entry.stored_size <= source.size);
    entry.offset = skip_local_header(source, entry.offset, name);
    end = entry.offset + entry.stored_size;
    require_sound(end <= source.size);
    if (!name.ends_with('/') && !entries_.emplace(name, entry).second)
      throw Error("it has two files named '", name, "'");
  }
}

const Zip::Entry& Zip::entry(const std::string& name) const {
  const auto found = entries_.find(name);
  if (found == entries_.end()) throw Error("it lacks '", name, "'");
  return found->second;
}

bool Zip::enter_folder_of(std::string_view name) {
  std::optional<std::string> root;
  for (const auto& [path, entry] : entries_) {
    const size_t length = path.find_last_of("/\\") + 1;
    if (path.substr(length) == name && (!root || length < root->size()))
      root = path.substr(0, length);
  }
  if (!root) return false;
  for (const auto& [path, entry] : std::exchange(entries_, {})) {
    if (!path.starts_with(*root)) continue;
    std::string inner = path.substr(root->size());
    if (root->ends_with('\\')) std::ranges::replace(inner, '\\', '/');  // As PowerShell writes.
    entries_.emplace(std::move(inner), entry);
  }
  return true;
}

const Zip::Entry& Zip::admit(const std::string& name, uint64_t needed) {
  constexpr uint64_t kBestDeflation = 1032;
  const Entry& found = entry(name);
  if (found.is_encrypted || (found.method != kStored && found.method != kDeflated)) {
    throw Error("'", name, "' is encrypted, or compressed in another way than by deflate. ",
                "Unpack the file and zip it again");
  }
  require_sound(found.method == kStored ? found.size == found.stored_size
                                        : found.size / kBestDeflation <= found.stored_size);
  const uint64_t surplus = found.size - std::min(found.size, needed);
  if (surplus > allowance_)
    throw Error("'", name, "' would unpack to ", found.size, " bytes, which is too large");
  allowance_ -= surplus;
  return found;
}

void Zip::extract(const std::string& name, std::span<char> into) const {
  const Entry& found = entry(name);
  std::optional<Inflater> inflater;
  if (found.method == kDeflated) inflater.emplace(source_, found);
  uLong checksum = 0;
  for (size_t done = 0; done < into.size(); done += kPiece) {
    const std::span<char> piece = into.subspan(done, std::min(kPiece, into.size() - done));
    if (!inflater) {
      source_.read(found.offset + done, piece);
    } else if (!inflater->read(piece)) {
      throw Error("it is damaged: '", name, "' cannot be unpacked");
    }
    checksum = crc32_z(checksum, zlib_bytes(piece.data()), piece.size());
  }
  if (checksum != found.checksum) throw Error("it is damaged: '", name, "' fails its checksum");
}

std::string Zip::text(const std::string& name) {
  std::string contents(admit(name, 0).size, '\0');
  extract(name, contents);
  return contents;
}

c10::Storage Zip::storage(const std::string& name, uint64_t needed) {
  const Entry& found = admit(name, needed);
  // Only libtorch's writer aligns its records.
  if (source_.mapping && found.method == kStored && found.offset % alignof(std::max_align_t) == 0)
    return part_of(source_.mapping, found.offset, found.size);
  c10::Storage memory = allocate_pages(found.size);
  extract(name, {static_cast<char*>(memory.mutable_data()), found.size});
  return memory;
}

}  // namespace fxx::archive

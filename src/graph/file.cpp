// The graph file. Its first line is `snell graph VERSION BYTES CHECKSUM`. Then come that many bytes
// of text, which describe the graph in words apart by white space, and then the data of each
// constant and state in turn. docs/pytorch.md has the grammar.
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstring>
#include <random>
#include <set>

#include "graph/node.hpp"

namespace snell {
namespace {

using namespace primitive;

constexpr int version = 1;
constexpr std::string_view magic = "snell graph ";
// What a file may ask for. Multiplying sums out, and finding names, take more than linear time.
constexpr size_t longest_description = 256 << 20;
constexpr int deepest_expression = 200;
constexpr size_t most_terms = 256;
constexpr size_t most_factors = 16;
constexpr size_t most_symbols = 4096;
/// By Atom::Kind.
constexpr std::string_view atom_names[] = {"symbol", "axis", "", "div", "mod", "min", "max"};

using File = std::unique_ptr<std::FILE, decltype([](std::FILE* file) { std::fclose(file); })>;

std::string checksum(std::string_view bytes) { return hex(hash_text(bytes)); }
std::string_view bytes_of(const Buffer& host) {
  return {static_cast<const char*>(host.data()), host.bytes()};
}

class Writer {
 public:
  explicit Writer(const GraphData& graph) {
    for (const Atom& symbol : graph.symbols)
      line("symbol", quoted(symbol.name), symbol.min, symbol.max, offset_of(symbol.a));
    const std::vector<bool> live = graph.live();
    std::vector<int> numbers;
    int count = 0;
    for (const Node& node : graph.nodes) {
      const bool kept = live[numbers.size()] || node.as<Input>();
      numbers.push_back(kept ? count++ : -1);
      if (!kept) continue;
      const auto number = [&](int operand) { return std::to_string(numbers[operand]); };
      line("node", name_of(node.type), list(node.shape, spell), list(node.operands, number),
           describe(node.primitive));
    }
    for (const auto& [state, id] : graph.updates) line("update", numbers[state], numbers[id]);
    for (const auto& [name, id] : graph.outputs) line("output", quoted(name), numbers[id]);
  }

  std::string text;
  std::vector<Buffer> data;

 private:
  static std::string words(const auto&... each) {
    return join(std::vector{fmt::format("{}", each)...}, " ");
  }
  void line(const auto&... each) { text += words(each...) + '\n'; }
  static std::string quoted(const std::string& name) { return words(name.size(), name); }
  static std::string list(const auto& items, const auto& show) {
    return items.empty() ? "0" : words(items.size(), join(items, " ", show));
  }

  static std::string spell(const Expr& e) {
    const auto atom = [](const AtomPtr& x) {
      const std::string_view name = atom_names[static_cast<int>(x->kind)];
      return x->is_variable() ? words(name, x->id) : words(name, spell(x->a), spell(x->b));
    };
    const auto monomial = [&](const Monomial& x) {
      return words(x.coefficient, list(x.atoms, atom));
    };
    return words(offset_of(e), list(monomials(e), monomial));
  }

  std::string store(const Buffer& buffer) {
    data.push_back(buffer.to_host());
    return checksum(bytes_of(data.back()));
  }

  std::string describe(const Primitive& primitive) {
    return std::visit(
        Overloaded{
            [](const Input& p) { return words("input", quoted(p.name)); },
            [&](const Constant& p) { return words("constant", store(p.data)); },
            [&](const State& p) { return words("state", quoted(p.name), store(p.data)); },
            [](const Literal& p) { return words("literal", p.value.bits); },
            [](const Iota& p) { return words("iota", spell(p.value)); },
            [](const Map& p) { return words("map", info(p.op).name); },
            [](const Reduce& p) { return words("reduce", info(p.op).name, p.axis); },
            [](const Scan& p) { return words("scan", info(p.op).name, p.axis); },
            [](const View& p) {
              return words("view", list(p.index, spell), list(p.guards, spell), p.fill.bits);
            },
            [](const Gather& p) { return words("gather", p.axis); },
            [](const Scatter& p) { return words("scatter", p.add ? "add" : "set", p.axis); },
            [](const Detach&) { return words("detach"); },
        },
        primitive);
  }
};

class Reader {
 public:
  Reader(std::FILE* file, uintmax_t size, std::optional<Device> device)
      : file_(file), unread_(size), device_(std::move(device)) {}

  Graph read() {
    read_text();
    while (!rest_.empty()) {
      const std::string_view kind = word();
      if (kind == "symbol") {
        read_symbol();
      } else if (kind == "node") {
        read_node();
      } else if (kind == "update") {
        const Tensor state = tensor();
        graph_.update(state, tensor());
      } else if (kind == "output") {
        const std::string name = quoted();
        graph_.output(name, tensor());
      } else {
        unknown("entry", kind);
      }
    }
    if (unread_ > 0) fail("it is damaged: {} bytes follow its end", unread_);
    return graph_;
  }

 private:
  [[noreturn]] static void unknown(std::string_view what, std::string_view name) {
    fail("it has the {} '{}', which this version of Snell does not know", what, name.substr(0, 40));
  }

  static size_t limit(size_t count, size_t most, std::string_view what) {
    if (count > most) fail("it has {} {}; the limit is {}", count, what, most);
    return count;
  }

  void require(double bytes) const {
    if (bytes > static_cast<double>(unread_))
      fail("it is cut short: {:.0f} more bytes are needed, and {} are left", bytes, unread_);
  }

  void fill(void* to, size_t bytes, std::string_view expected, std::string_view what) {
    if (std::fread(to, 1, bytes, file_) != bytes) fail("reading it failed");
    unread_ -= bytes;
    if (checksum({static_cast<char*>(to), bytes}) != expected)
      fail("it is damaged: {} does not match its checksum", what);
  }

  void read_text() {
    char first[80] = {};
    if (!std::fgets(first, sizeof(first), file_) || !std::string_view(first).starts_with(magic))
      fail("it is not a graph file");
    rest_ = first + magic.size();
    unread_ -= std::strlen(first);
    if (unread_ == 0 && !rest_.ends_with('\n')) fail("it is cut short in its first line");
    const int64_t found = number();
    if (found < 1) fail("it is damaged: there is no version {}", found);
    if (found > version)
      fail("its format is version {}, and this Snell reads up to {}: upgrade it", found, version);
    const size_t bytes = count(INT64_MAX);
    require(static_cast<double>(bytes));
    limit(bytes, longest_description, "bytes of description");
    text_.resize(bytes);
    fill(text_.data(), bytes, word(), "the description");
    rest_ = text_;
  }

  /// The next `length` bytes, which one byte of white space follows.
  std::string_view take(size_t length) {
    if (length >= rest_.size()) fail("it is damaged: an entry is incomplete");
    const std::string_view taken = rest_.substr(0, length);
    rest_.remove_prefix(length + 1);
    return taken;
  }
  std::string_view word() { return take(rest_.find_first_of(" \n")); }
  std::string quoted() { return std::string(take(count(INT64_MAX))); }

  int64_t number() {
    const std::string_view digits = word();
    int64_t value = 0;
    const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
    if (error != std::errc() || end != digits.data() + digits.size())
      fail("it is damaged: a number is not one");
    return value;
  }

  size_t count(size_t limit) {
    const int64_t value = number();
    if (static_cast<size_t>(value) >= limit) fail("it is damaged: {} is out of range", value);
    return value;
  }
  int axis() { return static_cast<int>(count(max_rank)); }
  Tensor tensor() { return tensors_[count(tensors_.size())]; }

  template <class Read>
  auto list(size_t most, std::string_view what, const Read& read) -> std::vector<decltype(read())> {
    std::vector<decltype(read())> items(limit(count(rest_.size()), most, what));
    std::ranges::generate(items, read);
    return items;
  }

  static size_t terms_of(const Expr& e) { return monomials(e).size() + (offset_of(e) != 0); }

  Expr coefficient() {
    const int64_t value = number();
    if (value < -unbounded) fail("it is damaged: {} is out of range", value);
    return value;
  }

  Expr expression(int depth = 0) {
    if (depth > deepest_expression) fail("it is damaged: an index is nested too deeply");
    Expr sum = coefficient();
    for (size_t monomials = count(rest_.size()); monomials > 0; monomials--) {
      Expr product = coefficient();
      for (const Expr& factor :
           list(most_factors, "factors in a term", [&] { return atom(depth); })) {
        limit(terms_of(product) * terms_of(factor), most_terms, "terms in a product");
        product = product * factor;
      }
      sum = sum + product;
      limit(terms_of(sum), most_terms, "terms in a sum");
    }
    return sum;
  }
  std::vector<Expr> expressions(size_t most, std::string_view what) {
    return list(most, what, [&] { return expression(); });
  }

  std::string new_name(std::string_view kind) {
    std::string name = quoted();
    if (!names_.emplace(kind, name).second) fail("it has the {} '{}' twice", kind, name);
    return name;
  }

  Expr atom(int depth) {
    const std::string_view kind = word();
    if (kind == "symbol") return symbols_[count(symbols_.size())];
    if (kind == "axis") return axes_[count(axes_.size())];
    const Expr a = expression(depth + 1);
    const Expr b = expression(depth + 1);
    if (kind == "div") return a / b;
    if (kind == "mod") return a % b;
    if (kind == "min") return min(a, b);
    if (kind == "max") return max(a, b);
    unknown("index function", kind);
  }

  DType type() {
    const std::string_view name = word();
    for (int type = 0; type <= static_cast<int>(DType::F64); type++) {
      if (name_of(static_cast<DType>(type)) == name) return static_cast<DType>(type);
    }
    unknown("type", name);
  }

  Op op() {
    const std::string_view name = word();
    for (int op = 0; op <= static_cast<int>(Op::Rsqrt); op++) {
      if (info(static_cast<Op>(op)).name == name) return static_cast<Op>(op);
    }
    unknown("function", name);
  }

  Buffer data(DType type, const Shape& shape) {
    auto bytes = static_cast<double>(size_of(type));
    std::vector<int64_t> sizes;
    for (const Dim& size : shape) {
      sizes.push_back(size.constant().value_or(-1));
      bytes *= static_cast<double>(sizes.back());
    }
    require(bytes);
    const Buffer host(type, sizes);
    fill(host.data(), host.bytes(), word(), "the data of a tensor");
    return device_ ? host.to(*device_) : host;
  }

  void read_symbol() {
    limit(symbols_.size() + 1, most_symbols, "symbols");
    const std::string name = quoted();
    const int64_t min = number();
    const int64_t max = number();
    symbols_.push_back(graph_.symbol(name, min, max, number()));
  }

  /// A braced list's members are evaluated in order.
  Primitive primitive(DType type, const Shape& shape) {
    const std::string_view kind = word();
    if (kind == "input") return Input{new_name(kind)};
    if (kind == "constant") return Constant{data(type, shape)};
    if (kind == "state") return State{new_name(kind), data(type, shape)};
    if (kind == "literal") return Literal{{number()}};
    if (kind == "iota") return Iota{expression()};
    if (kind == "map") return Map{op()};
    if (kind == "reduce") return Reduce{op(), axis()};
    if (kind == "scan") return Scan{op(), axis()};
    if (kind == "view")
      return View{expressions(max_rank, "axes"), expressions(most_terms, "guards"), {number()}};
    if (kind == "gather") return Gather{axis()};
    if (kind == "detach") return Detach{};
    if (kind != "scatter") unknown("primitive", kind);
    const std::string_view mode = word();
    if (mode != "add" && mode != "set") unknown("scatter", mode);
    return Scatter{axis(), mode == "add"};
  }

  void read_node() {
    const DType element = type();
    axes_.clear();
    const Shape shape = expressions(max_rank, "axes");
    axes_ = make_axes(shape);
    const std::vector<Tensor> operands = list(3, "operands", [&] { return tensor(); });
    tensors_.push_back(add_node(graph_, primitive(element, shape), element, shape, operands));
  }

  std::FILE* file_;
  uintmax_t unread_;
  std::optional<Device> device_;
  std::string text_;
  std::string_view rest_;

  Graph graph_;
  std::vector<Dim> symbols_;
  std::vector<Expr> axes_;  ///< Of the node that is being read.
  std::vector<Tensor> tensors_;
  std::set<std::pair<std::string_view, std::string>> names_;
};

bool write_all(const std::string& path, const Writer& content) {
  const File file(std::fopen(path.c_str(), "wbx"));
  const auto put = [&](std::string_view bytes) {
    return std::fwrite(bytes.data(), 1, bytes.size(), file.get()) == bytes.size();
  };
  const std::string& text = content.text;
  return file && put(fmt::format("{}{} {} {}\n", magic, version, text.size(), checksum(text))) &&
         put(text) &&
         std::ranges::all_of(content.data, [&](const Buffer& x) { return put(bytes_of(x)); }) &&
         std::fflush(file.get()) == 0 && fsync(fileno(file.get())) == 0;
}

}  // namespace

void Graph::save(const std::filesystem::path& path) const {
  const std::string partial = fmt::format("{}.{:x}.partial", path.string(), std::random_device()());
  if (write_all(partial, Writer(*data_)) && std::rename(partial.c_str(), path.c_str()) == 0) return;
  const int cause = errno;
  std::remove(partial.c_str());
  fail("cannot write {}: {}", path.string(), std::strerror(cause));
}

Graph Graph::load(const std::filesystem::path& path, const std::optional<Device>& device) {
  try {
    std::error_code error;
    const uintmax_t size = std::filesystem::file_size(path, error);
    if (error) fail("{}", error.message());
    const File file(std::fopen(path.c_str(), "rb"));
    if (!file) fail("{}", std::strerror(errno));
    return Reader(file.get(), size, device).read();
  } catch (const OutOfMemory&) {
    throw;
  } catch (const Error& error) {
    fail("cannot load {}: {}", path.string(), error.what());
  }
}

}  // namespace snell

// cuBLASLt's batched product. The constants and layouts are those of cublasLt.h.
#include <algorithm>
#include <ranges>
#include <sstream>

#include "backends/cuda/cuda.hpp"
#include "runtime/library.hpp"
#include "runtime/system.hpp"

namespace snell {
namespace {

constexpr std::string_view library_name = "cuBLASLt";
constexpr size_t workspace_bytes = 32 << 20;
constexpr int compute_f32 = 68, compute_tf32 = 77;
constexpr int first_transpose = 3;
constexpr int batch_count = 5, batch_stride = 6;
constexpr int most_workspace = 1, reduction_schemes = 3, first_alignment = 5;
/// Partial sums are kept in f32 and added in a fixed order.
constexpr uint32_t in_compute_type = 2;

int data_type(DType type) { return type == DType::F16 ? 2 : type == DType::BF16 ? 14 : 0; }

/// The strides of a load or a store along `axes`, if its index is exactly a linear combination of
/// them. An axis that is the constant 0 is absent.
std::optional<Shape> strides_of(const Term& access, const std::vector<Expr>& axes) {
  Shape strides;
  Expr whole = 0;
  for (const Expr& axis : axes) {
    strides.push_back(substitute(access->index[0], [&](const Atom& atom) -> std::optional<Expr> {
      if (atom.kind == Atom::Kind::Symbol) return std::nullopt;
      return atom.kind == Atom::Kind::Axis && axis != 0 && atom.id == id_of(axis) ? 1 : 0;
    }));
    whole = whole + strides.back() * axis;
  }
  return whole == access->index[0] ? std::optional(strides) : std::nullopt;
}

/// Appends a column-major matrix's rows, columns, column stride and batch stride, and says whether
/// it is transposed.
std::optional<bool> describe(const Term& access, Expr rows, Expr columns, const Expr& batch,
                             Shape& sizes) {
  auto strides = strides_of(access, {rows, columns, batch});
  if (!strides || (*strides)[2].min() < 0) return std::nullopt;
  const bool transposed = rows != 0 && (*strides)[0] != 1;
  if (transposed) {
    std::swap(rows, columns);
    std::swap((*strides)[0], (*strides)[1]);
  }
  const auto extent = [](const Expr& axis) { return axis == 0 ? 1 : extent_of(axis); };
  const Expr stride = columns == 0 ? extent(rows) : (*strides)[1];
  if ((rows != 0 && (*strides)[0] != 1) || (stride - extent(rows)).min() < 0 ||
      extent(rows).min() < 1 || extent(columns).min() < 1)
    return std::nullopt;
  sizes.insert(sizes.end(), {extent(rows), extent(columns), stride, (*strides)[2]});
  return transposed;
}

/// A call's sizes are four for each of A, B and D (see `describe`), and then the batch size. The
/// offer's text gives the types, the transpositions and which parameters are A and B.
class Product : public Library::Function {
 public:
  Product(void* library, const std::string& text) : library_(library) {
    std::istringstream(text.substr(library_name.size())) >> type_ >> compute_ >> transposed_[0] >>
        transposed_[1] >> params_[0] >> params_[1];
    call("cublasLtCreate", &handle_);
  }
  Product(const Product&) = delete;
  Product& operator=(const Product&) = delete;
  ~Product() override { find<void*>("cublasLtDestroy")(handle_); }

  void launch(const Call& given, void* stream) const override {
    constexpr int first_address = 13;
    const std::vector<int64_t>& sizes = given.grid.sizes;
    if (sizes != sizes_) prepare(sizes);
    const auto address = [&](int param) { return given.arguments[sizes[first_address + param]]; };
    const float one = 1;
    const float zero = 0;
    call("cublasLtMatmul", handle_, &operation_, &one, address(params_[0]), &layouts_[0],
         address(params_[1]), &layouts_[1], &zero, address(0), &layouts_[2], address(0),
         &layouts_[2], &algorithm_, given.arguments[sizes.back()], workspace_bytes, stream);
  }

 private:
  /// Room for any of the library's descriptors.
  using Opaque = std::array<uint64_t, 64>;

  template <class... Args>
  auto find(const char* name) const -> int (*)(Args...) {
    void* function = find_symbol(library_, name);
    if (!function) fail("this cuBLASLt lacks {}", name);
    return reinterpret_cast<int (*)(Args...)>(function);
  }
  template <class... Args>
  void call(const char* name, Args... args) const {
    if (const int status = find<Args...>(name)(args...))
      fail("{} failed with status {}", name, status);
  }

  void prepare(const std::vector<int64_t>& sizes) const {
    const auto set = [&](const char* function, Opaque& target, int attribute, auto value) {
      call(function, &target, attribute, &value, sizeof(value));
    };
    sizes_.clear();
    Opaque preference{};
    call("cublasLtMatmulDescInit_internal", &operation_, sizeof(Opaque), compute_,
         data_type(DType::F32));
    call("cublasLtMatmulPreferenceInit_internal", &preference, sizeof(Opaque));
    set("cublasLtMatmulPreferenceSetAttribute", preference, most_workspace, workspace_bytes);
    set("cublasLtMatmulPreferenceSetAttribute", preference, reduction_schemes, in_compute_type);
    for (int i = 0; i < 4; i++)
      set("cublasLtMatmulPreferenceSetAttribute", preference, first_alignment + i, uint32_t{16});
    for (int i = 0; i < 2; i++)
      set("cublasLtMatmulDescSetAttribute", operation_, first_transpose + i, transposed_[i]);
    for (size_t i = 0; i < 3; i++) {
      call("cublasLtMatrixLayoutInit_internal", &layouts_[i], sizeof(Opaque), type_, sizes[4 * i],
           sizes[4 * i + 1], sizes[4 * i + 2]);
      set("cublasLtMatrixLayoutSetAttribute", layouts_[i], batch_count,
          static_cast<int32_t>(sizes[12]));
      set("cublasLtMatrixLayoutSetAttribute", layouts_[i], batch_stride, sizes[4 * i + 3]);
    }
    // The result of a heuristic starts with its algorithm.
    int found = 0;
    call("cublasLtMatmulAlgoGetHeuristic", handle_, &operation_, &layouts_[0], &layouts_[1],
         &layouts_[2], &layouts_[2], &preference, 1, &algorithm_, &found);
    if (found == 0) fail("cuBLASLt has no kernel for these sizes");
    sizes_ = sizes;
  }

  void* library_;
  void* handle_ = nullptr;
  int type_ = 0, compute_ = 0;
  std::array<int32_t, 2> transposed_{}, params_{};
  // Descriptors for the latest sizes. The CUDA context's mutex guards them.
  mutable std::vector<int64_t> sizes_;
  mutable Opaque operation_{}, algorithm_{};
  mutable std::array<Opaque, 3> layouts_{};
};

class Cublas : public Library {
 public:
  explicit Cublas(std::string path) : path_(std::move(path)) {}

  std::string_view name() const override { return library_name; }

  std::optional<Offer> offer(const Form& form, bool may_round) const override {
    if (form.stages[0]->operands.size() > 1) return std::nullopt;
    const Term& store = form.stages[0]->operands[0];
    const DType type = form.params[0].type;
    const auto sum = as_plain(store->operands[0], fresh_id(store));
    if (!sum || sum->op != Op::Add || !is_map(sum->body, Op::Mul) || store->type != DType::F32 ||
        store->write != Write::Set || !is_number(store->operands[1], 1))
      return std::nullopt;
    std::vector<Term> loads;
    for (const Term& x : sum->body->operands) {
      const Term& load = loads.emplace_back(is_map(x, Op::Cast) ? x->operands[0] : x);
      if (load->kind != Kind::Load || load->type != type) return std::nullopt;
    }
    // cuBLASLt is column-major: D's contiguous axis is its rows, and A is the operand that has that
    // axis.
    const auto contiguous = std::ranges::find_if(store->axes, [&](const Expr& axis) {
      return slope(index_term(store->index[0]), axis) == 1;
    });
    if (contiguous == store->axes.end()) return std::nullopt;
    if (!depends_on(loads[0], *contiguous)) std::swap(loads[0], loads[1]);
    Expr columns = 0;
    Expr batch = 0;
    for (const Expr& axis : store->axes | std::views::reverse) {
      if (axis != *contiguous)
        (columns == 0 && !depends_on(loads[0], axis) ? columns : batch) = axis;
    }
    Offer offer{.workspace_bytes = workspace_bytes};
    const auto a = describe(loads[0], *contiguous, sum->axis, batch, offer.sizes);
    const auto b = describe(loads[1], sum->axis, columns, batch, offer.sizes);
    if (!a || !b || !describe(store, *contiguous, columns, batch, offer.sizes)) return std::nullopt;
    offer.sizes.push_back(batch == 0 ? 1 : extent_of(batch));
    const bool rounds = type == DType::F32 && may_round;
    offer.text =
        fmt::format("{} {} {} {:d} {:d} {} {}\n", library_name, data_type(type),
                    rounds ? compute_tf32 : compute_f32, *a, *b, loads[0]->id, loads[1]->id);
    return offer.sizes.back().min() > 0 ? std::optional(offer) : std::nullopt;
  }

  std::shared_ptr<const Function> load(const std::string& text) const override {
    void* library = open_library(path_);
    if (!library) fail("cannot open {}", path_);
    return std::make_shared<Product>(library, text);
  }

 private:
  std::string path_;
};

}  // namespace

std::shared_ptr<const Library> find_cublas(int newest_major) {
  const std::vector<std::string> paths = find_cuda_files("libcublasLt.so", newest_major);
  return paths.empty() ? nullptr : std::make_shared<Cublas>(paths[0]);
}

}  // namespace snell

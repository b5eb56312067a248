// The library's exports: an XLA FFI handler for each kernel. No other file knows about XLA.

#include <iterator>
#include <string>
#include <utility>

#include "common/call.h"
#include "common/isa.h"
#include "xla/ffi/api/ffi.h"

namespace jaxops {

using Kernel = void(const Call&);
Kernel Add, Admit, After, Cut, Dots, Drain, Fill, Find, Group, Insert, LookUp, Merge, Pool, Read,
    Round, Sum, UpdateRows, UpdateWhole, Write;

namespace {

namespace ffi = xla::ffi;

// Tests set this to show that results do not depend on it. 0 means the size of XLA's pool.
std::atomic<int> num_threads{0};

Type TypeOf(ffi::DataType type) {
  switch (type) {
    case ffi::F32: return Type::kFloat32;
    case ffi::BF16: return Type::kBfloat16;
    case ffi::F16: return Type::kFloat16;
    case ffi::S32: return Type::kInt32;
    case ffi::U32: return Type::kUint32;
    case ffi::U8: return Type::kUint8;
    case ffi::PRED: return Type::kBool;
    case ffi::F8E3M4:
    case ffi::F8E4M3:
    case ffi::F8E4M3B11FNUZ:
    case ffi::F8E4M3FN:
    case ffi::F8E4M3FNUZ:
    case ffi::F8E5M2:
    case ffi::F8E5M2FNUZ:
    case ffi::F8E8M0FNU: return Type::kFloat8;
    default: return Type::kOther;
  }
}

Array View(const ffi::AnyBuffer& buffer, int64_t row_axes) {
  Array array{static_cast<char*>(buffer.untyped_data()), 1, 1, TypeOf(buffer.element_type())};
  const auto sizes = buffer.dimensions();
  for (int64_t axis = 0; axis < static_cast<int64_t>(sizes.size()); ++axis) {
    (axis < row_axes ? array.rows : array.width) *= sizes[axis];
  }
  return array;
}

// `row_axes` has, for each argument and then each result, how many of its axes count rows.
ffi::Error Run(Kernel* kernel, ffi::ThreadPool& pool, ffi::RemainingArgs args,
               ffi::RemainingRets results, ffi::Span<const int64_t> settings,
               ffi::Span<const int64_t> row_axes) try {
  Require(row_axes.size() == args.size() + results.size(), "expected row_axes for each array");
  Call call{{}, {}, {settings.begin(), settings.end()}, num_threads, {}};
  if (call.num_threads == 0) call.num_threads = pool.num_threads();
  call.schedule = [&pool](std::function<void()> task) { pool.Schedule(std::move(task)); };
  for (size_t i = 0; i < args.size(); ++i) {
    const auto buffer = args.get<ffi::AnyBuffer>(i);
    Require(buffer.has_value(), "an argument is not an array");
    call.args.push_back(View(*buffer, row_axes[i]));
  }
  for (size_t i = 0; i < results.size(); ++i) {
    auto buffer = results.get<ffi::AnyBuffer>(i);
    Require(buffer.has_value(), "a result is not an array");
    call.results.push_back(View(**buffer, row_axes[args.size() + i]));
  }
  kernel(call);
  return ffi::Error::Success();
} catch (const std::bad_alloc&) {
  return ffi::Error(ffi::ErrorCode::kResourceExhausted, "jaxops: a kernel ran out of memory");
} catch (const std::exception& error) {
  return ffi::Error::InvalidArgument(std::string("jaxops: ") + error.what());
}

template <Kernel* kernel>
XLA_FFI_Error* Handle(XLA_FFI_CallFrame* frame) {
  static const auto* handler =
      ffi::Ffi::Bind()
          .Ctx<ffi::ThreadPool>()
          .RemainingArgs()
          .RemainingRets()
          .Attr<ffi::Span<const int64_t>>("settings")
          .Attr<ffi::Span<const int64_t>>("row_axes")
          .To([](ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets results,
                 ffi::Span<const int64_t> settings, ffi::Span<const int64_t> row_axes) {
            return Run(kernel, pool, args, results, settings, row_axes);
          })
          .release();
  return handler->Call(frame);
}

// Compiled programs outlive an upgrade in JAX's persistent cache. So when a kernel's arguments or
// meaning change, raise the number in its name, here and in Python.
constexpr std::pair<const char*, XLA_FFI_Handler*> kHandlers[] = {
    {"jaxops_add_v1", Handle<Add>},
    {"jaxops_admit_v2", Handle<Admit>},
    {"jaxops_after_v1", Handle<After>},
    {"jaxops_cut_v1", Handle<Cut>},
    {"jaxops_dots_v1", Handle<Dots>},
    {"jaxops_drain_v1", Handle<Drain>},
    {"jaxops_fill_v2", Handle<Fill>},
    {"jaxops_find_v1", Handle<Find>},
    {"jaxops_group_v1", Handle<Group>},
    {"jaxops_insert_v1", Handle<Insert>},
    {"jaxops_look_up_v2", Handle<LookUp>},
    {"jaxops_merge_v1", Handle<Merge>},
    {"jaxops_pool_v1", Handle<Pool>},
    {"jaxops_read_v1", Handle<Read>},
    {"jaxops_round_v1", Handle<Round>},
    {"jaxops_sum_v1", Handle<Sum>},
    {"jaxops_update_rows_v6", Handle<UpdateRows>},
    {"jaxops_update_whole_v1", Handle<UpdateWhole>},
    {"jaxops_write_v1", Handle<Write>},
};

}  // namespace

#pragma GCC visibility push(default)

// These list the kernels, and give null past the last.
extern "C" const char* jaxops_name(unsigned index) {
  return index < std::size(kHandlers) ? kHandlers[index].first : nullptr;
}
extern "C" XLA_FFI_Handler* jaxops_handler(unsigned index) {
  return index < std::size(kHandlers) ? kHandlers[index].second : nullptr;
}

// CMakeLists.txt computes this from the sources.
extern "C" const char* jaxops_digest() { return JAXOPS_DIGEST; }

// These are only for tests.
extern "C" void jaxops_limit_vectors(int bytes) { max_vector_bytes = bytes; }
extern "C" void jaxops_set_num_threads(int count) { num_threads = count; }

#pragma GCC visibility pop

}  // namespace jaxops

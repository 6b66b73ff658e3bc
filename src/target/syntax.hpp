// What the languages of generated code spell differently. The rest of it is in the part of C that
// they share, with the prelude's names. The defaults are C++.
#pragma once

#include <fmt/core.h>

#include <string>
#include <string_view>

namespace snell {

/// A format, which may leave out any of its arguments.
struct Spelling {
  std::string_view format;
  std::string operator()(const auto&... arguments) const {
    return fmt::format(fmt::runtime(format), arguments...);
  }
};

struct Syntax {
  // Values.
  Spelling constant{"const {0} {1} = {2};"};  ///< type, name, value
  Spelling real{"{0}({1:#})"};                ///< type, a finite double
  Spelling logical{"{0} {1} {2}"};            ///< a bool, one of & | ^, a bool
  Spelling instance{"{0}<{1}>"};              ///< a function, the type or number that it is for

  // Memory.
  Spelling parameter_type{"{0}*"};           ///< element type
  Spelling as_pointer{"pointer<{0}>({1})"};  ///< element type, a word of the arguments
  Spelling retyped{"({0}*){1}"};             ///< element type, an address
  Spelling address_type{"auto"};
  Spelling advanced{"{0} + {1}"};   ///< address, elements, bytes in one
  Spelling load{"*({1})"};          ///< type, address
  Spelling store{"*({1}) = {2};"};  ///< type, address, value

  // Adjacent elements that move together.
  Spelling pack_type{"auto"};
  Spelling load_pack{"load_pack<{0}, {1}>({2})"};  ///< count, whether it streams, address, bytes
  Spelling part{"part({1}, {2})"};                 ///< type, pack, the element's number
  Spelling store_pack{"store_pack({2}, {3});"};    ///< type, bytes, address, values
  Spelling copy_pack{"copy_pack({1}, {2});"};      ///< bytes, address, a pack

  // A job's shared memory.
  Spelling shared_parameter{", char* shared"}, shared_argument{", shared"};
  Spelling shared_address{"({0}*)(shared + {1} + {2})"};  ///< type, bytes, a constant more

  // A launch.
  Spelling argument{"arguments.at[{0}]"};  ///< its number
  /// The head of `run_job`, from the number of arguments and their alignment.
  Spelling entry{
      "using Arguments = Words<{0}, {1}>;\nFUNCTION void run_job(i64 job, i32 thread, char* "
      "shared, const Arguments& arguments)"};
};

}  // namespace snell

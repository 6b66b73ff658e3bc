// stb reads and writes the files.
#include "image.hpp"

#include <algorithm>
#include <cmath>
#include <fstream>
#include <memory>
#include <numbers>
#include <snell/error.hpp>
#include <string_view>

#define STB_IMAGE_IMPLEMENTATION
#define STBI_FAILURE_USERMSG
#define STBI_ONLY_BMP
#define STBI_ONLY_JPEG
#define STBI_ONLY_PNG
#include <stb_image.h>
#define STB_IMAGE_WRITE_IMPLEMENTATION
#include <stb_image_write.h>

namespace {

void check_size(const std::string& name, int64_t height, int64_t width) {
  if (height < 1 || width < 1 || height > (1 << 28) / width) {
    throw snell::Error(name + ": an image must have 1 to 2^28 pixels, not " +
                       std::to_string(width) + " × " + std::to_string(height));
  }
}

double sinc(double x) {
  return x == 0 ? 1 : std::sin(std::numbers::pi * x) / (std::numbers::pi * x);
}

double weight_at(double x, Filter filter) {
  x = std::abs(x);
  if (filter == Filter::Lanczos) return x < 3 ? sinc(x) * sinc(x / 3) : 0;
  return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? ((2.5 - 0.5 * x) * x - 4) * x + 2 : 0;
}

/// Resizes the rows, and makes them the columns: twice over, that resizes an image.
Image resize_and_turn(const Image& image, int64_t size, Filter filter) {
  check_size("resize", size, image.height);
  Image result{size, image.height, std::vector<uint8_t>(size * image.height * 3)};
  const double step = static_cast<double>(image.width) / static_cast<double>(size);
  const double stretch = std::max(step, 1.0);  // Shrinking widens the filter.
  for (int64_t to = 0; to < size; to++) {
    const double center = (to + 0.5) * step - 0.5;
    const int64_t first = std::max<int64_t>(0, std::ceil(center - 3 * stretch));
    std::vector<double> weights;
    double total = 0;
    for (int64_t from = first; from < image.width && from < center + 3 * stretch; from++)
      total += weights.emplace_back(weight_at((from - center) / stretch, filter));
    for (int64_t row = 0; row < image.height; row++) {
      for (int color = 0; color < 3; color++) {
        const uint8_t* values = &image.rgb[(row * image.width + first) * 3 + color];
        double sum = 0;
        for (size_t i = 0; i < weights.size(); i++) sum += weights[i] * values[3 * i];
        result.rgb[(to * image.height + row) * 3 + color] =
            static_cast<uint8_t>(std::lround(std::clamp(sum / total, 0.0, 255.0)));
      }
    }
  }
  return result;
}

/// The EXIF block of a JPEG or PNG file, if it has one within its first MiB.
std::string exif_of(const std::string& path) {
  using namespace std::string_view_literals;
  std::string start(1 << 20, '\0');
  std::ifstream(path, std::ios::binary).read(start.data(), std::ssize(start));
  const std::string_view mark = start.starts_with("\xFF\xD8") ? "Exif\0\0"sv : "eXIf"sv;
  const size_t at = start.find(mark);
  return at == start.npos ? "" : start.substr(at + mark.size());
}

/// How the camera was held, from 1 (upright) to 8.
int64_t orientation_in(std::string_view exif) {
  constexpr size_t orientation_tag = 0x112, entry_bytes = 12;
  const bool is_big_endian = exif.starts_with("MM");
  const auto number = [&](size_t at, size_t bytes) {
    size_t value = 0;
    for (size_t i = 0; i < bytes && at + bytes <= exif.size(); i++)
      value = value << 8 | static_cast<uint8_t>(exif[at + (is_big_endian ? i : bytes - 1 - i)]);
    return value;
  };
  if (number(2, 2) != 42) return 1;  // TIFF's signature
  const size_t directory = number(4, 4);
  for (size_t index = 0; index < number(directory, 2); index++) {
    const size_t entry = directory + 2 + index * entry_bytes;
    if (number(entry, 2) == orientation_tag) return static_cast<int64_t>(number(entry + 8, 2));
  }
  return 1;
}

Image upright(Image image, int64_t orientation) {
  if (orientation < 2 || orientation > 8) return image;
  const bool swaps_axes = orientation > 4;
  const bool from_right = orientation == 2 || orientation == 3 || orientation > 6;
  const bool from_below = orientation != 2 && orientation != 5 && orientation != 8;
  Image result = swaps_axes ? Image{image.width, image.height} : Image{image.height, image.width};
  for (int64_t row = 0; row < result.height; row++) {
    for (int64_t column = 0; column < result.width; column++) {
      int64_t y = swaps_axes ? column : row, x = swaps_axes ? row : column;
      if (from_right) x = image.width - 1 - x;
      if (from_below) y = image.height - 1 - y;
      const auto pixel = image.rgb.begin() + 3 * (y * image.width + x);
      result.rgb.insert(result.rgb.end(), pixel, pixel + 3);
    }
  }
  return result;
}

}  // namespace

Image read_image(const std::string& path) {
  int width = 0, height = 0, channels = 0;
  if (stbi_info(path.c_str(), &width, &height, &channels))
    check_size(path, std::abs(int64_t{height}), width);  // A BMP's sign says which way is up.
  const std::unique_ptr<uint8_t, void (*)(void*)> rgb(
      stbi_load(path.c_str(), &width, &height, &channels, 3), stbi_image_free);
  if (!rgb) {
    const char* reason = stbi_failure_reason();
    throw snell::Error(path + ": cannot be read as JPEG, PNG or BMP: " + (reason ? reason : ""));
  }
  return upright({height, width, {rgb.get(), rgb.get() + int64_t{3} * height * width}},
                 orientation_in(exif_of(path)));
}

void write_png(const std::string& path, const Image& image) {
  std::ofstream file(path, std::ios::binary);
  const auto write = [](void* to, void* bytes, int count) {
    static_cast<std::ofstream*>(to)->write(static_cast<char*>(bytes), count);
  };
  const bool encoded =
      stbi_write_png_to_func(write, &file, static_cast<int>(image.width),
                             static_cast<int>(image.height), 3, image.rgb.data(), 0);
  if (!encoded || !file.flush()) throw snell::Error(path + ": cannot be written");
}

Image resize(const Image& image, int64_t height, int64_t width, Filter filter) {
  return resize_and_turn(resize_and_turn(image, width, filter), height, filter);
}

Image center_crop(const Image& image, int64_t size) {
  if (size > image.height || size > image.width)
    throw snell::Error("center_crop: the image is smaller than " + std::to_string(size));
  Image result{size, size};
  for (int64_t row = 0; row < size; row++) {
    const int64_t start =
        (row + (image.height - size) / 2) * image.width + (image.width - size) / 2;
    const auto first = image.rgb.begin() + 3 * start;
    result.rgb.insert(result.rgb.end(), first, first + 3 * size);
  }
  return result;
}

snell::Buffer normalize(const Image& image, const std::vector<double>& mean,
                        const std::vector<double>& deviation) {
  if (mean.size() != 3 || deviation.size() != 3)
    throw snell::Error("normalize: image_mean and image_std must have three numbers each");
  std::vector<float> planes;
  for (size_t color = 0; color < 3; color++) {
    for (size_t i = color; i < image.rgb.size(); i += 3)
      planes.push_back(static_cast<float>((image.rgb[i] / 255.0 - mean[color]) / deviation[color]));
  }
  return {planes, {1, 3, image.height, image.width}};
}

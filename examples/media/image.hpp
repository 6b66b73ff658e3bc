// Image files, and resizing as Pillow does it, which is what vision models were trained on.
#pragma once

#include <cstdint>
#include <snell/buffer.hpp>
#include <string>
#include <vector>

struct Image {
  int64_t height = 0, width = 0;
  std::vector<uint8_t> rgb;  ///< [height, width, 3]
};

/// A JPEG, PNG or BMP file of at most 2^28 pixels, turned as its EXIF data says.
/// Transparency is dropped.
Image read_image(const std::string& path);
void write_png(const std::string& path, const Image& image);

enum class Filter : uint8_t { Bicubic, Lanczos };
Image resize(const Image& image, int64_t height, int64_t width, Filter filter);
/// The middle `size` × `size` pixels, which must be there.
Image center_crop(const Image& image, int64_t size);
/// (value / 255 - mean) / deviation for each colour, as f32 [1, 3, height, width].
snell::Buffer normalize(const Image& image, const std::vector<double>& mean,
                        const std::vector<double>& deviation);

// Written by scripts/record_cublas.py. A table's two axes run through `measured_sizes`.
#pragma once

#include "src/gdn/cublas.hpp"

namespace lastbit::cublas {

using enum SplitKind;

// clang-format off
/// A lone [64, depth] times [depth, cols], by depth and then by cols.
inline constexpr SplitTable splits_of_64_rows{{
    {{  // rows_rows
        {one, s32, s32, s32, s32},
        {s32, s32, s32, s32, s32},
        {s32, s32, s32, s32, one},
        {s32, s32, s32, one, one},
        {s32, s32, by4, by4, by4},
    }},
    {{  // columns_rows
        {one, one, one, one, one},
        {one, one, one, one, one},
        {one, one, one, one, one},
        {one, one, one, one, one},
        {one, one, s64, s64, s64},
    }},
    {{  // rows_columns
        {s32, s32, s32, one, one},
        {s32, s32, s32, one, one},
        {s32, s32, s32, one, one},
        {s32, s32, s32, one, one},
        {s32, s32, s64, by4, by4},
    }},
    {{  // columns_columns
        {s32, s32, s32, one, one},
        {s32, s32, s32, one, one},
        {s32, s32, s32, one, one},
        {s32, s32, s32, one, one},
        {s32, s32, s64, by4, by4},
    }},
}};

/// A lone [rows, 64] times [64, cols], by rows and then by cols.
inline constexpr SplitTable splits_of_depth_64{{
    {{  // rows_rows
        {one, s32, s32, s32, s32},
        {s32, s32, s32, s32, s32},
        {s32, s32, s32, s32, s32},
        {s32, s32, s32, s32, s32},
        {one, s32, s32, s32, one},
    }},
    {{  // columns_rows
        {one, one, one, one, one},
        {one, one, one, one, one},
        {one, one, one, one, one},
        {one, one, one, one, one},
        {one, one, one, one, one},
    }},
    {{  // rows_columns
        {s32, s32, s32, one, one},
        {s32, s32, s32, one, one},
        {s32, s32, s32, one, one},
        {s32, s32, s32, one, one},
        {s32, by5, s32, one, one},
    }},
    {{  // columns_columns
        {s32, s32, s32, one, one},
        {s32, s32, s32, one, one},
        {s32, s32, s32, one, one},
        {s32, s32, s32, one, one},
        {s32, by5, s32, one, one},
    }},
}};

/// The batches of [rows, 64] times [64, cols] that keep a -0.
inline constexpr auto keeping_batches = std::to_array<Batches>({
    {Layout::columns_rows, 64, 64, 45086, 45144},
    {Layout::columns_rows, 96, 128, 140, 65535},
    {Layout::columns_rows, 96, 192, 109, 110},
    {Layout::columns_rows, 96, 192, 132, 132},
    {Layout::columns_rows, 96, 256, 68, 143},
    {Layout::columns_rows, 128, 64, 16159, 16170},
    {Layout::columns_rows, 128, 64, 16395, 16434},
    {Layout::columns_rows, 128, 64, 16633, 16698},
    {Layout::columns_rows, 128, 64, 17205, 17226},
    {Layout::columns_rows, 128, 64, 17438, 17490},
    {Layout::columns_rows, 128, 64, 17689, 17754},
    {Layout::columns_rows, 128, 64, 17954, 18018},
    {Layout::columns_rows, 128, 64, 18543, 18546},
    {Layout::columns_rows, 128, 64, 18749, 18810},
    {Layout::columns_rows, 128, 64, 19009, 19074},
    {Layout::columns_rows, 128, 64, 19331, 19338},
    {Layout::columns_rows, 128, 64, 19853, 19866},
    {Layout::columns_rows, 128, 64, 20065, 20130},
    {Layout::columns_rows, 128, 64, 20329, 20394},
    {Layout::columns_rows, 128, 64, 21401, 21450},
    {Layout::columns_rows, 128, 64, 29650, 29700},
    {Layout::columns_rows, 128, 64, 31974, 32076},
    {Layout::columns_rows, 128, 128, 151, 165},
    {Layout::columns_rows, 128, 256, 73, 82},
    {Layout::columns_rows, 128, 256, 91, 143},
    {Layout::columns_rows, 192, 64, 9189, 9196},
    {Layout::columns_rows, 192, 64, 9350, 9372},
    {Layout::columns_rows, 192, 64, 9505, 9548},
    {Layout::columns_rows, 192, 64, 9681, 9724},
    {Layout::columns_rows, 192, 64, 9857, 9900},
    {Layout::columns_rows, 192, 64, 10033, 10076},
    {Layout::columns_rows, 192, 64, 10209, 10252},
    {Layout::columns_rows, 192, 64, 10385, 10428},
    {Layout::columns_rows, 192, 64, 10561, 10604},
    {Layout::columns_rows, 192, 64, 10737, 10780},
    {Layout::columns_rows, 192, 64, 10913, 10956},
    {Layout::columns_rows, 192, 64, 11089, 11132},
    {Layout::columns_rows, 192, 64, 11265, 11308},
    {Layout::columns_rows, 192, 64, 11441, 11484},
    {Layout::columns_rows, 192, 64, 11617, 11660},
    {Layout::columns_rows, 192, 64, 11793, 11836},
    {Layout::columns_rows, 192, 64, 11969, 12012},
    {Layout::columns_rows, 192, 64, 12150, 12188},
    {Layout::columns_rows, 192, 64, 12321, 12364},
    {Layout::columns_rows, 192, 64, 12497, 12540},
    {Layout::columns_rows, 192, 64, 12673, 12716},
    {Layout::columns_rows, 192, 64, 12849, 12892},
    {Layout::columns_rows, 192, 64, 13042, 13068},
    {Layout::columns_rows, 192, 64, 13201, 13244},
    {Layout::columns_rows, 192, 64, 13377, 13420},
    {Layout::columns_rows, 192, 64, 13553, 13596},
    {Layout::columns_rows, 192, 64, 13748, 13772},
    {Layout::columns_rows, 192, 64, 13917, 13948},
    {Layout::columns_rows, 192, 64, 14081, 14124},
    {Layout::columns_rows, 192, 64, 14257, 14300},
    {Layout::columns_rows, 192, 64, 14433, 14476},
    {Layout::columns_rows, 192, 64, 14651, 14652},
    {Layout::columns_rows, 192, 64, 14795, 14828},
    {Layout::columns_rows, 192, 64, 14961, 15004},
    {Layout::columns_rows, 192, 64, 15137, 15180},
    {Layout::columns_rows, 192, 64, 15355, 15356},
    {Layout::columns_rows, 192, 64, 15696, 15708},
    {Layout::columns_rows, 192, 64, 15841, 15884},
    {Layout::columns_rows, 192, 64, 16586, 16588},
    {Layout::columns_rows, 192, 128, 99, 110},
    {Layout::columns_rows, 192, 256, 47, 55},
    {Layout::columns_rows, 192, 256, 62, 77},
    {Layout::columns_rows, 192, 256, 79, 110},
    {Layout::columns_rows, 256, 128, 71, 82},
    {Layout::columns_rows, 256, 128, 100, 132},
    {Layout::columns_rows, 256, 256, 35, 41},
    {Layout::columns_rows, 256, 256, 47, 82},
    {Layout::columns_rows, 256, 256, 100, 132},
    {Layout::rows_columns, 256, 256, 121, 132},
    {Layout::columns_columns, 96, 256, 126, 132},
    {Layout::columns_columns, 128, 256, 116, 132},
    {Layout::columns_columns, 256, 128, 117, 132},
    {Layout::columns_columns, 256, 256, 58, 66},
    {Layout::columns_columns, 256, 256, 118, 132},
});
// clang-format on

}  // namespace lastbit::cublas

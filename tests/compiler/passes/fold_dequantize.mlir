// RUN: --ternq-fold-dequantize
!w = !ternq.binary<"q1_0", "tile16.v1", [32, 128]>
!codes = tensor<2x1x64xi32>
!scales = tensor<2x1x8xi32>

// CHECK-LABEL: @transposed
// CHECK-NOT: ternq.dequantize
// CHECK: %[[Y:.+]] = "ternq.matmul"(%arg2, %{{.+}}) {precision = "exact"}
// CHECK-NEXT: return %[[Y]]
func.func @transposed(%codes: !codes, %scales: !scales, %x: tensor<4x128xf32>) -> tensor<4x32xf32> {
  %w = "ternq.bind"(%codes, %scales) : (!codes, !scales) -> !w
  %dense = "ternq.dequantize"(%w) : (!w) -> tensor<32x128xf32>
  %turned = stablehlo.transpose %dense, dims = [1, 0] : (tensor<32x128xf32>) -> tensor<128x32xf32>
  %y = stablehlo.dot_general %x, %turned, contracting_dims = [1] x [0]
    : (tensor<4x128xf32>, tensor<128x32xf32>) -> tensor<4x32xf32>
  return %y : tensor<4x32xf32>
}

// CHECK-LABEL: @weights_on_the_left
// CHECK-NOT: ternq.dequantize
// CHECK: %[[X:.+]] = stablehlo.transpose %arg2
// CHECK: %[[Y:.+]] = "ternq.matmul"(%[[X]],
// CHECK: stablehlo.transpose %[[Y]]
func.func @weights_on_the_left(%codes: !codes, %scales: !scales, %x: tensor<128x4xf32>) -> tensor<32x4xf32> {
  %w = "ternq.bind"(%codes, %scales) : (!codes, !scales) -> !w
  %dense = "ternq.dequantize"(%w) : (!w) -> tensor<32x128xf32>
  %y = stablehlo.dot_general %dense, %x, contracting_dims = [1] x [0]
    : (tensor<32x128xf32>, tensor<128x4xf32>) -> tensor<32x4xf32>
  return %y : tensor<32x4xf32>
}

// CHECK-LABEL: @a_sum_over_rows_is_no_matmul_of_ours
// CHECK: ternq.dequantize
// CHECK: stablehlo.dot_general
func.func @a_sum_over_rows_is_no_matmul_of_ours(%codes: !codes, %scales: !scales, %x: tensor<4x32xf32>) -> tensor<4x128xf32> {
  %w = "ternq.bind"(%codes, %scales) : (!codes, !scales) -> !w
  %dense = "ternq.dequantize"(%w) : (!w) -> tensor<32x128xf32>
  %y = stablehlo.dot_general %x, %dense, contracting_dims = [1] x [0]
    : (tensor<4x32xf32>, tensor<32x128xf32>) -> tensor<4x128xf32>
  return %y : tensor<4x128xf32>
}

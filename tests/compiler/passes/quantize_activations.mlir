// RUN: --ternq-quantize-activations
!w = !ternq.binary<"q1_0", "tile16.v1", [32, 128]>
!codes = tensor<2x1x64xi32>
!scales = tensor<2x1x8xi32>
!short_blocks = !ternq.ternary<"q2_0", "tile16.v1", [32, 128]>
!x = tensor<4x128xf32>
!y = tensor<4x32xf32>

// CHECK-LABEL: @shared
// CHECK-DAG: %[[BY_128:.+]] = "ternq.quantize"(%arg4) {{.*}} -> !ternq.int8<tensor<4x128xf32>, 128>
// CHECK-DAG: %[[BY_64:.+]] = "ternq.quantize"(%arg4) {{.*}} -> !ternq.int8<tensor<4x128xf32>, 64>
// CHECK-NOT: ternq.quantize
// CHECK: "ternq.matmul"(%[[BY_128]],
// CHECK-NEXT: "ternq.matmul"(%[[BY_128]],
// CHECK-NEXT: "ternq.matmul"(%[[BY_64]],
// CHECK-NEXT: "ternq.matmul"(%arg4,
func.func @shared(%codes: !codes, %scales: !scales, %c: tensor<2x2x64xi32>, %s: tensor<2x2x8xi32>, %x: !x) -> (!y, !y, !y, !y) {
  %w = "ternq.bind"(%codes, %scales) : (!codes, !scales) -> !w
  %short = "ternq.bind"(%c, %s) : (tensor<2x2x64xi32>, tensor<2x2x8xi32>) -> !short_blocks
  %first = "ternq.matmul"(%x, %w) {precision = "int8"} : (!x, !w) -> !y
  %second = "ternq.matmul"(%x, %w) {precision = "int8"} : (!x, !w) -> !y
  %finer = "ternq.matmul"(%x, %short) {precision = "int8"} : (!x, !short_blocks) -> !y
  %exact = "ternq.matmul"(%x, %w) {precision = "exact"} : (!x, !w) -> !y
  return %first, %second, %finer, %exact : !y, !y, !y, !y
}

// RUN: --ternq-expand-rotations
!w = !ternq.binary<"q1_0", "tile16.v1", [32, 128]>
!codes = tensor<2x1x64xi32>
!scales = tensor<2x1x8xi32>
!x = tensor<4x128xf32>
!y = tensor<4x32xf32>
#rotation = {block = 64, signs = "80000000000000000000000000000001", value_heads = 1, key_heads = 1}

// CHECK-LABEL: @once_for_both_matmuls_and_undone_for_rows
// CHECK: %[[X:.+]] = "ternq.rotate"(%arg2) {inverse = false
// CHECK-NEXT: "ternq.bind"(%arg0, %arg1) :
// CHECK-NEXT: "ternq.matmul"(%[[X]],
// CHECK-NEXT: "ternq.matmul"(%[[X]],
// CHECK-NEXT: %[[STORED:.+]] = "ternq.take"
// CHECK-NEXT: %[[ROWS:.+]] = "ternq.rotate"(%[[STORED]]) {inverse = true
// CHECK-NEXT: return {{.*}}, %[[ROWS]] :
func.func @once_for_both_matmuls_and_undone_for_rows(%codes: !codes, %scales: !scales, %x: !x, %ids: tensor<4xi32>) -> (!y, !y, !x) {
  %w = "ternq.bind"(%codes, %scales) {rotation = #rotation} : (!codes, !scales) -> !w
  %first = "ternq.matmul"(%x, %w) {precision = "int8"} : (!x, !w) -> !y
  %second = "ternq.matmul"(%x, %w) {precision = "exact"} : (!x, !w) -> !y
  %rows = "ternq.take"(%w, %ids) : (!w, tensor<4xi32>) -> !x
  return %first, %second, %rows : !y, !y, !x
}

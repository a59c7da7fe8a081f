// RUN: --ternq-weights-to-parameters

// A name is text, whatever it holds, and is declared once.
// CHECK: util.global private @"layer 0: up" = #flow.parameter.named<"model"::"layer 0: up"> : tensor<64xi32>
// CHECK-NEXT: func.func @main
// CHECK-NEXT: util.global.load immutable @"layer 0: up"
// CHECK-NEXT: util.global.load immutable @"layer 0: up"
func.func @main() -> (tensor<64xi32>, tensor<64xi32>) {
  %once = stablehlo.custom_call @ternq.parameter() {mhlo.backend_config = {name = "layer 0: up"}} : () -> tensor<64xi32>
  %again = stablehlo.custom_call @ternq.parameter() {mhlo.backend_config = {name = "layer 0: up"}} : () -> tensor<64xi32>
  return %once, %again : tensor<64xi32>, tensor<64xi32>
}

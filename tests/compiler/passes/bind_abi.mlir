// RUN: --ternq-bind-abi | KEPT
// RUN: --ternq-bind-abi --donate 0 | DONATED

// KEPT: %arg2: !hal.buffer{{.*}}ternq.updates = array<i64: -1>
// KEPT: util.optimization_barrier %arg0
// KEPT: hal.tensor.alias {{.+}} to %arg2
// DONATED: %arg1: tensor<2xf32>) {{.*}}ternq.updates = array<i64: 0>
// DONATED-NOT: util.optimization_barrier %arg0
// DONATED: util.optimization_barrier %arg1
func.func @main(%cache: tensor<8xf32>, %new: tensor<2xf32>) -> tensor<8xf32> {
  %updated = tensor.insert_slice %new into %cache[3] [2] [1] : tensor<2xf32> into tensor<8xf32>
  return %updated : tensor<8xf32>
}

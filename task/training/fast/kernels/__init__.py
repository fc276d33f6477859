"""Loops that Numba compiles for the CPU on first use, and then keeps on disk.

| Module | Contents |
| --- | --- |
| `simd` | The decorators that compile a loop, and blocks of sums in vector registers |
| `conv_pool` | A convolution of any size with ReLU and max-pooling, for any model |
| `linear` | Linear layers and the loss, on a few samples |
| `perceptron` | An epoch of SGD on a perceptron |
| `cnn` | The built-in CNN, put together from `cnn_convolutions` and `linear` |
| `fasttext` | The built-in fastText |

They share these conventions:

- Feature maps are (image, y, x, channel), and input pictures are torch's (image, channel, y, x).
- `d_x` is the gradient of the loss with respect to x.
- A *winner* is the corner of a 2x2 square, from 0 to 3, that a max-pooled output came from. An
  array called `pooled` holds two feature maps: the outputs, and their winners.
- A loop writes its results into arrays that it is given, and checks no bounds. The tests in
  `recognition`, `perceptron` and `fusion` of `task.training.fast` guarantee the shapes.
"""

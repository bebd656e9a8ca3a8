"""Trains the small Fashion-MNIST classifier in testdata/, and writes it there with its debug info and some samples.

Needs TensorFlow and the data set: `apt-get install dataset-fashion-mnist`, or give the folder of its four files.
"""

import argparse
import gzip
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.core.framework.graph_debug_info_pb2 import GraphDebugInfo

REPOSITORY = Path(__file__).resolve().parents[1]
TESTDATA = REPOSITORY / "testdata"
STEPS, BATCH, SAMPLES = 2000, 64, 300

# Makes the tensor for a parameter, from its name and its value before training.
Parameter = Callable[[str, np.ndarray], tf.Tensor]


class Network:
    """A convolution, three depthwise-separable blocks and a dense head."""

    def __init__(self, parameter: Parameter, training: bool) -> None:
        self.parameter = parameter
        self.training = training
        self.random = np.random.default_rng(0)

    def logits(self, image: tf.Tensor) -> tf.Tensor:
        x = self.convolution(image, "stem", size=3, channels=16, stride=2)
        for block, (channels, stride) in enumerate([(32, 2), (64, 1), (64, 2)], start=1):
            x = self.depthwise(x, f"block{block}/depthwise", stride)
            x = self.convolution(x, f"block{block}/pointwise", size=1, channels=channels, stride=1)
        with tf.name_scope("head"):
            features = tf.reshape(x, [-1, x.shape[1:].num_elements()])
            product = tf.matmul(features, self.kernel(features.shape[1], 10))
            return tf.nn.bias_add(product, self.parameter("bias", np.zeros(10)))

    def convolution(self, x: tf.Tensor, name: str, size: int, channels: int, stride: int) -> tf.Tensor:
        with tf.name_scope(name):
            x = tf.nn.conv2d(x, self.kernel(size, size, x.shape[3], channels), stride, "SAME")
            return tf.nn.relu6(self.batch_norm(x))

    def depthwise(self, x: tf.Tensor, name: str, stride: int) -> tf.Tensor:
        with tf.name_scope(name):
            x = tf.nn.depthwise_conv2d(x, self.kernel(3, 3, x.shape[3], 1), [1, stride, stride, 1], "SAME")
            return tf.nn.relu6(self.batch_norm(x))

    def batch_norm(self, x: tf.Tensor) -> tf.Tensor:
        ones, zeros = np.ones(x.shape[3]), np.zeros(x.shape[3])
        gamma, beta = self.parameter("gamma", ones), self.parameter("beta", zeros)
        mean, variance = self.parameter("mean", zeros), self.parameter("variance", ones)
        y, new_mean, new_variance = tf.nn.fused_batch_norm(
            x, gamma, beta, mean, variance, is_training=self.training, exponential_avg_factor=0.02
        )
        if self.training:
            tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, [mean.assign(new_mean), variance.assign(new_variance)])
        return y

    def kernel(self, *shape: int) -> tf.Tensor:
        return self.parameter("kernel", self.random.normal(0, np.prod(shape[:-1]) ** -0.5, shape))


def read_split(folder: Path, split: str) -> tuple[np.ndarray, np.ndarray]:
    """Images in 0..1, and their classes."""

    def read(name: str, header_bytes: int) -> np.ndarray:
        content = gzip.decompress((folder / f"{split}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header_bytes)

    return read("images-idx3", 16).reshape(-1, 28, 28, 1) / np.float32(255), read("labels-idx1", 8).astype(np.int32)


def train(images: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
    """The parameters, in the order that the network asks for them."""
    variables = []

    def variable(name: str, initial: np.ndarray) -> tf.Variable:
        variables.append(tf.Variable(initial, name=name, dtype=tf.float32))
        return variables[-1]

    with tf.Graph().as_default(), tf.Session() as session:
        image, label = tf.placeholder(tf.float32, (BATCH, 28, 28, 1)), tf.placeholder(tf.int32, (BATCH,))
        loss = tf.losses.sparse_softmax_cross_entropy(label, Network(variable, training=True).logits(image))
        step = tf.train.create_global_step()
        update = tf.train.AdamOptimizer(tf.train.cosine_decay(0.01, step, STEPS)).minimize(loss, step)
        session.run(tf.global_variables_initializer())
        for batch in np.random.default_rng(0).integers(len(images), size=(STEPS, BATCH)):
            feeds = {image: images[batch], label: labels[batch]}
            session.run([update, tf.get_collection(tf.GraphKeys.UPDATE_OPS)], feeds)
        return session.run(variables)


def freeze(parameters: list[np.ndarray]) -> tf.Graph:
    trained = iter(parameters)
    with tf.Graph().as_default() as graph:
        network = Network(lambda name, _: tf.constant(next(trained), name=name), training=False)
        tf.nn.softmax(network.logits(tf.placeholder(tf.float32, (None, 28, 28, 1), "image")), name="probabilities")
    return graph


def debug_info(graph: tf.Graph) -> GraphDebugInfo:
    """Each node's frames in this file, outermost first as TensorFlow writes them, under a path that suits any clone."""
    info = GraphDebugInfo(files=[Path(__file__).resolve().relative_to(REPOSITORY).as_posix()])
    frame_ids: dict[tuple[int, str], int] = {}
    for trace_id, node in enumerate(graph.get_operations()):
        info.name_to_trace_id[f"{node.name}@"] = trace_id
        for frame in node.traceback:
            if frame.filename == __file__:
                frame_id = frame_ids.setdefault((frame.lineno, frame.name), len(frame_ids))
                info.traces_by_id[trace_id].frame_id.append(frame_id)
    for (line, function), frame_id in frame_ids.items():
        info.frames_by_id[frame_id].CopyFrom(GraphDebugInfo.FileLineCol(file_index=0, line=line, func=function))
    return info


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    folder = parser.parse_args().folder
    graph = freeze(train(*read_split(folder, "train")))
    images, labels = read_split(folder, "t10k")
    with tf.Session(graph=graph) as session:
        correct = session.run("probabilities:0", {"image:0": images}).argmax(axis=1) == labels
    print(f"top-1: {correct.mean():.1%} of the test set, {correct[:SAMPLES].mean():.1%} of the samples")
    (TESTDATA / "fashion.pb").write_bytes(graph.as_graph_def().SerializeToString(deterministic=True))
    (TESTDATA / "fashion.pb.debug").write_bytes(debug_info(graph).SerializeToString(deterministic=True))
    np.savez_compressed(TESTDATA / "fashion.npz", image=images[:SAMPLES])
    np.savetxt(TESTDATA / "fashion-labels.txt", labels[:SAMPLES], "%d")


if __name__ == "__main__":
    main()

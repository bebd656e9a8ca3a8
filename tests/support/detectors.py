"""An SSD as the Object Detection API exports it for TFLite."""

import numpy as np

from .source import scratch, weights
from .tensorflow_sources import tf

SIDE, CELLS, CLASSES, COUNT = 16, 4, 3, 5


def ssd(is_by_class=False):
    """A SavedModel for pixels in -1..1, and what TFLiteConverter makes of it. Its post-processing is only a tag."""
    options = {"max_detections": f"i: {COUNT}", "max_classes_per_detection": "i: 1", "num_classes": f"i: {CLASSES}"}
    options |= {"use_regular_nms": f"b: {str(is_by_class).lower()}"}
    options |= {"nms_score_threshold": "f: 0.1", "nms_iou_threshold": "f: 0.3"}
    options |= {"y_scale": "f: 10", "x_scale": "f: 8", "h_scale": "f: 5", "w_scale": "f: 4"}
    attributes = " ".join(f'attr {{ key: "{key}" value {{ {value} }} }}' for key, value in options.items())

    @tf.function(experimental_implements=f'name: "TFLite_Detection_PostProcess" {attributes}', autograph=False)
    def post_process(boxes, scores, anchors):
        return tuple(tf.constant(0.0, name=name) for name in ("boxes", "scores", "classes", "count"))

    centres = 0.3 + 0.4 * np.indices((CELLS, CELLS)).reshape(2, -1).T / (CELLS - 1)
    anchors = np.float32(np.hstack([centres, np.full_like(centres, 0.3)]))

    @tf.function(input_signature=[tf.TensorSpec((1, SIDE, SIDE, 3), name="image")], autograph=False)
    def detect(image):
        cells = tf.nn.conv2d(image, weights(4, 4, 3, 5 + CLASSES, scale=0.2), 4, "VALID")
        cells = tf.reshape(cells, (1, CELLS * CELLS, -1))
        results = post_process(cells[..., :4], tf.sigmoid(cells[..., 4:]), tf.constant(anchors))
        return dict(zip(("boxes", "classes", "scores", "total"), results, strict=True))

    folder, file = scratch("ssd"), scratch("ssd.tflite")
    tf.saved_model.save(tf.Module(), str(folder), detect)
    file.write_bytes(tf.lite.TFLiteConverter.from_saved_model(str(folder)).convert())
    return folder, file

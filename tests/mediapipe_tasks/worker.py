"""Runs in MediaPipe's Python: `worker.py TASK MODEL IMAGES.npy` prints what the task makes of each image, as JSON."""

import json
import sys

import mediapipe as mp
import numpy as np
from mediapipe.tasks.python import BaseOptions, vision

task, model, images = sys.argv[1:]
base = BaseOptions(model_asset_path=model)


def classification(image):
    with vision.ImageClassifier.create_from_options(vision.ImageClassifierOptions(base)) as classifier:
        return {it.category_name: it.score for it in classifier.classify(image).classifications[0].categories}


def segmentation(image):
    with vision.ImageSegmenter.create_from_options(vision.ImageSegmenterOptions(base)) as segmenter:
        masks = segmenter.segment(image).confidence_masks
        return {name: mask.numpy_view().tolist() for name, mask in zip(segmenter.labels, masks, strict=True)}


def detection(image):
    with vision.ObjectDetector.create_from_options(vision.ObjectDetectorOptions(base)) as detector:
        found = [(it.categories[0], it.bounding_box) for it in detector.detect(image).detections]
        return [[it.category_name, it.score, box.origin_x, box.origin_y, box.width, box.height] for it, box in found]


def embedding(image):
    with vision.ImageEmbedder.create_from_options(vision.ImageEmbedderOptions(base)) as embedder:
        return embedder.embed(image).embeddings[0].embedding.tolist()


print(json.dumps([globals()[task](mp.Image(mp.ImageFormat.SRGB, pixels.copy())) for pixels in np.load(images)]))

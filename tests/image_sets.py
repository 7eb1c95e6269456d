"""Small Parquet image sets in the layout of the Hugging Face hub."""

import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image


def encoded(pixels, **options):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG", **options)
    return buffer.getvalue()


def write_image_set(path, images, labels, names):
    features = {"img": {"_type": "Image"}, "label": {"names": names, "_type": "ClassLabel"}}
    table = pa.table({"img": [{"bytes": encoded(image), "path": None} for image in images], "label": labels})
    path.parent.mkdir(exist_ok=True)
    pq.write_table(table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})}), path)

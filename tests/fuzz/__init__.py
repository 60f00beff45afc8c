"""Fuzz targets. Each has `check(data)`, which raises on a fault, and `seeds()`.

pip install atheris
python -m tests.fuzz otlp_protobuf CORPUS_FOLDER -max_total_time=300
"""

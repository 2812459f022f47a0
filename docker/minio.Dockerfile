# MinIO no longer publishes images, so this one is conda-forge's build.
FROM mambaorg/micromamba:2.3.2
RUN micromamba install -y -n base -c conda-forge minio-server=2025.01.20.14.49.07 curl \
    && micromamba clean --all --yes \
    && mkdir -p "$HOME/data/babylon-rl"
ENV MINIO_UPDATE=off MINIO_BROWSER=off
HEALTHCHECK --interval=5s CMD ["/opt/conda/bin/curl", "-fsS", "http://127.0.0.1:9000/minio/health/live"]
# A folder in its data is a bucket.
CMD ["minio", "server", "/home/mambauser/data", "--address", ":9000"]

# The image of both cluster files. Build it from the repository's root:
#   docker build -f release_tests/cluster/Dockerfile -t YOUR_REGISTRY/distrain-release .
FROM rayproject/ray:2.61.0-py311-gpu
RUN sudo apt-get update && sudo apt-get install -y dataset-fashion-mnist
COPY --chown=ray . /home/ray/distrain
WORKDIR /home/ray/distrain
RUN pip install --no-cache-dir --constraint constraints.txt .
ENV PYTHONPATH=/home/ray/distrain

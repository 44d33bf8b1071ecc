FROM python:3.13-slim
# Build with --build-arg EXTRAS='[models]' for a worker with the embedded models.
ARG EXTRAS=""
COPY . /source
RUN pip install --no-cache-dir -c /source/constraints.txt "/source$EXTRAS" && rm -r /source && useradd --create-home duplex
USER duplex
ENTRYPOINT ["duplex-gateway"]
CMD ["serve", "--host", "0.0.0.0"]

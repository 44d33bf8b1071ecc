FROM python:3.13-slim
# --build-arg EXTRAS= makes a far smaller image, with no torch, for a gateway whose workers are elsewhere.
ARG EXTRAS="[models,mcp]"
COPY . /source
RUN pip install --no-cache-dir -c /source/constraints.txt "/source$EXTRAS" && rm -r /source && useradd --create-home duplex
USER duplex
ENTRYPOINT ["duplex-gateway"]
CMD ["serve", "--host", "0.0.0.0"]

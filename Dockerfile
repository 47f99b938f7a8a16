FROM python:3.11-slim

COPY pyproject.toml README.md /src/
COPY protos /src/protos
COPY server /src/server
COPY client /src/client
# The package's optional extras, such as [ray] or [torch].
ARG EXTRAS=""
RUN pip install --no-cache-dir "/src$EXTRAS" && rm -r /src \
    && useradd --create-home --uid 10001 lexome && install -d -o lexome -m 700 /data && mkdir /events

USER 10001
# Compile the kernels into the user's cache at build time, so that containers do not compile them at start.
RUN python -c "from lexome_server.application.kernel_warmup import warm_up_kernels; warm_up_kernels()"

VOLUME /data
EXPOSE 50051 9464
# The private socket works with TLS and on any port. The TCP address is the fallback for another --data.
HEALTHCHECK --interval=10s --timeout=15s --start-period=15m \
    CMD lexome health --data "${LEXOME_DATA:-/data}" || lexome health --server 127.0.0.1:50051
ENTRYPOINT ["lexome"]
# With this listen address, the server requires LEXOME_TOKEN.
CMD ["serve", "--data", "/data", "--listen", "0.0.0.0:50051", "--metrics", "0.0.0.0:9464"]

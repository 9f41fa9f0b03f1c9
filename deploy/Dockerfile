# From the repository's root: docker build -f deploy/Dockerfile -t s3unpack .
FROM rust:1.95-bookworm AS build
ARG FEATURES=""
WORKDIR /source
COPY . .
RUN cargo build --locked --release --bin s3unpack --features "$FEATURES" && strip target/release/s3unpack

FROM debian:bookworm-slim
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /source/target/release/s3unpack /usr/local/bin/
USER 65532:65532
ENTRYPOINT ["s3unpack"]

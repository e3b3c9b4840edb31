# An image with the same binary as `cargo xtask dist` writes, for those who build with podman or Docker.
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
# The context has no .git, so pass --build-arg TOWLINE_BUILD_COMMIT=$(git rev-parse --short=12 HEAD).
ARG TOWLINE_BUILD_COMMIT=unknown
RUN cargo xtask dist && cp target/dist/towline /towline

FROM scratch
ARG TOWLINE_BUILD_COMMIT=unknown
LABEL org.opencontainers.image.revision=$TOWLINE_BUILD_COMMIT
COPY --from=build /towline /towline
USER 65532:65532
ENTRYPOINT ["/towline"]
CMD ["run"]

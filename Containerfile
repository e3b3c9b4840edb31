# The same image as `cargo xtask dist` writes, for those who build with podman or Docker.
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo xtask dist && cp target/dist/towline /towline

FROM scratch
COPY --from=build /towline /towline
USER 65532:65532
ENTRYPOINT ["/towline"]
CMD ["run"]

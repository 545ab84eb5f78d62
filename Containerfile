# The same files as `cargo xtask image` packs, for the architecture that it is built on.
FROM docker.io/library/rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo xtask image --rootfs /rootfs

FROM scratch
COPY --from=build /rootfs /
ENV PATH=/usr/bin:/bin GPUWRIGHT_SIM_LIBRARY=/usr/lib/gpuwright/libnvidia_ml_sim.so
ENTRYPOINT ["/usr/bin/gpuwright"]

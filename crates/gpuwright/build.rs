fn main() {
    // In a container on a simulated node this program is `nvidia-smi`, and brings its own C library along. An
    // `rpath`, unlike a `runpath`, wins over the container's `LD_LIBRARY_PATH`.
    println!("cargo::rustc-link-arg-bins=-Wl,--disable-new-dtags,-rpath,$ORIGIN/gpuwright-libraries");
}

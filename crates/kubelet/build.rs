//! Generates the gRPC code. protox parses the files, so no `protoc` is needed.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let descriptors = protox::compile(
        ["device_plugin.proto", "pod_resources.proto", "registration.proto", "dra.proto"],
        ["proto"],
    )?;
    Ok(tonic_prost_build::configure().compile_fds(descriptors)?)
}

//! Generates the API's Rust code with protox, so that a build needs no `protoc`.

use prost::Message;
use std::{env, error::Error, fs, path::PathBuf};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    let mut descriptors = protox::compile(["mountwarden/v1/agent.proto"], ["proto"])?;
    tonic_prost_build::configure().btree_map(".").build_transport(false).compile_fds(descriptors.clone())?;

    // The agent keeps these in memory for reflection, and comments are most of their size.
    for file in &mut descriptors.file {
        file.source_code_info = None;
    }
    let path = PathBuf::from(env::var("OUT_DIR")?).join("descriptors.bin");
    Ok(fs::write(path, descriptors.encode_to_vec())?)
}

//! Sends a runtime's archive to the agent, from a file or from a pipe.

use crate::unit::Digest;
use anyhow::{Context, Result, ensure};
use futures_util::Stream;
use mountwarden_api::v1::import_runtime_request::Part;
use mountwarden_api::{Client, v1};
use sha2::{Digest as _, Sha256};
use std::fs::File;
use std::io::{IsTerminal, Read, Seek};
use std::os::fd::AsFd;
use std::path::Path;
use tonic::Code;

const CHUNK_BYTES: u64 = 256 << 10;

/// A file is sent only if the agent lacks it. `-` is standard input.
pub async fn import_runtime(mut agent: Client, name: String, archive: &Path) -> Result<v1::Runtime> {
    let file = match archive.to_str() {
        Some("-") => std::io::stdin().as_fd().try_clone_to_owned().map(File::from),
        _ => File::open(archive),
    };
    let mut file = file.with_context(|| format!("cannot open {archive:?}"))?;
    ensure!(!file.is_terminal(), "standard input is a terminal; pipe the archive in, or name its file");
    ensure!(!file.metadata()?.is_dir(), "{archive:?} is a folder; pipe it in with `tar -C FOLDER -c .`");
    let mut header = v1::Runtime { name, ..Default::default() };
    if file.metadata()?.is_file() {
        let start = file.stream_position()?;
        header.digest = Digest::of(chunks(&file).fold(Sha256::new(), Sha256::chain_update)).to_string();
        match agent.import_runtime(messages(&header, std::iter::empty())).await {
            Err(status) if status.code() == Code::NotFound => file.seek(std::io::SeekFrom::Start(start))?,
            stored => return Ok(stored.map(|_| header)?),
        };
    }
    let stored = agent.import_runtime(messages(&header, chunks(file))).await?.into_inner();
    Ok(if header.digest.is_empty() { v1::Runtime { digest: stored.digest, ..header } } else { header })
}

/// A read error truncates the archive, and the agent refuses a truncated archive.
fn chunks(mut file: impl Read) -> impl Iterator<Item = Vec<u8>> {
    std::iter::from_fn(move || {
        let mut chunk = Vec::new();
        file.by_ref()
            .take(CHUNK_BYTES)
            .read_to_end(&mut chunk)
            .is_ok_and(|length| length > 0)
            .then_some(chunk)
    })
}

fn messages<I: Iterator<Item = Vec<u8>>>(
    header: &v1::Runtime,
    data: I,
) -> impl Stream<Item = v1::ImportRuntimeRequest> + use<I> {
    let parts = [Part::Header(header.clone())].into_iter().chain(data.map(Part::Data));
    futures_util::stream::iter(parts.map(|part| v1::ImportRuntimeRequest { part: Some(part) }))
}

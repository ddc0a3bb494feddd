//! The handshake, and the framing of messages. zbus' own connection would buffer 128 MiB for any caller.

use anyhow::{Result, bail, ensure};
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use zbus::connection::handshake::{AuthMechanism, Command};
use zbus::message::{Message, PrimaryHeader};

const MAX_LINE_BYTES: u64 = 512;
const MAX_LINES: usize = 16;
/// The fixed part of a header, and the length of the rest.
const FIXED_HEADER_BYTES: usize = 16;
const MAX_MESSAGE_BYTES: usize = 1 << 20;
const GUID: &str = "6d6f756e7477617264656e0000000001";

/// The socket's credentials identify the caller. If a client also names its user, the two must match.
pub async fn handshake(
    input: &mut (impl AsyncBufRead + Unpin),
    output: &mut (impl AsyncWrite + Unpin),
    uid: u32,
) -> Result<()> {
    ensure!(input.read_u8().await? == 0, "it is not D-Bus");
    let mut awaits_data = false;
    let mut is_authenticated = false;
    for _ in 0..MAX_LINES {
        let mut line = String::new();
        (&mut *input).take(MAX_LINE_BYTES).read_line(&mut line).await?;
        ensure!(line.ends_with("\r\n"), "a line is too long");
        let authenticate =
            |claim: Option<Vec<u8>>| match claim.is_none_or(|claim| claim == uid.to_string().as_bytes()) {
                true => zbus::Guid::from_static_str(GUID).map(|guid| Command::Ok(guid.into())),
                false => Ok(Command::Rejected("EXTERNAL".into())),
            };
        let reply = match line.parse() {
            Ok(Command::Begin) if is_authenticated => return Ok(()),
            Ok(Command::Auth(Some(AuthMechanism::External), None)) => Command::Data(None),
            Ok(Command::Auth(Some(AuthMechanism::External), claim)) => authenticate(claim)?,
            Ok(Command::Data(claim)) if awaits_data => authenticate(claim)?,
            // After this refusal a client passes no descriptors. The kernel drops any that it sends anyway.
            Ok(Command::NegotiateUnixFD) => Command::Error("descriptors are not taken".to_owned()),
            _ => Command::Rejected("EXTERNAL".into()),
        };
        awaits_data = matches!(reply, Command::Data(_));
        is_authenticated =
            matches!(reply, Command::Ok(_)) || is_authenticated && matches!(reply, Command::Error(_));
        output.write_all(format!("{reply}\r\n").as_bytes()).await?;
    }
    bail!("the handshake does not end")
}

pub async fn read(input: &mut (impl AsyncBufRead + Unpin)) -> Result<Message> {
    let mut bytes = vec![0; FIXED_HEADER_BYTES];
    input.read_exact(&mut bytes).await?;
    let (_, length) = PrimaryHeader::parse_with_len(&bytes)?;
    ensure!(length <= MAX_MESSAGE_BYTES, "the message is too large");
    // The buffer grows as bytes arrive, because the header's length cannot be trusted.
    input.take(length.saturating_sub(FIXED_HEADER_BYTES) as u64).read_to_end(&mut bytes).await?;
    Ok(Message::from_parts(bytes, &mut Vec::new())?)
}

//! One client's connection. It knows its caller, and passes incoming bytes through the `authority` rewriter.

use super::authority::Rewriter;
use crate::front::caller::Caller;
use crate::unit::Grant;
use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::UnixStream;
use tonic::transport::server::Connected;

pub struct Connection {
    stream: UnixStream,
    rewriter: Rewriter,
    caller: Caller,
}

impl Connection {
    pub fn new(stream: UnixStream, grant: &Arc<Grant>) -> anyhow::Result<Self> {
        let caller = Caller::on(&stream, grant)?;
        Ok(Self { stream, rewriter: Rewriter::new(), caller })
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { stream, rewriter, .. } = self.get_mut();
        while !rewriter.has_output() {
            let mut buffer = [0; 2048];
            let mut bytes = ReadBuf::new(&mut buffer);
            ready!(Pin::new(&mut *stream).poll_read(context, &mut bytes))?;
            if bytes.filled().is_empty() {
                break;
            }
            rewriter.feed(bytes.filled()).ok_or(ErrorKind::InvalidData)?;
        }
        let output = rewriter.take_output(into.remaining());
        into.put_slice(output.as_slice());
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

impl Connected for Connection {
    type ConnectInfo = Caller;

    fn connect_info(&self) -> Self::ConnectInfo {
        self.caller.clone()
    }
}

//! Why a request was refused, in terms that each front end can translate.

use std::fmt::Display;

/// Named after the gRPC codes, whose use the .proto documents.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    InvalidArgument,
    PermissionDenied,
    NotFound,
    AlreadyExists,
    Aborted,
    ResourceExhausted,
    FailedPrecondition,
    DeadlineExceeded,
    Unavailable,
    Internal,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub code: Code,
    pub message: String,
}

impl Code {
    pub fn because(self, message: impl Display) -> Refusal {
        Refusal { code: self, message: message.to_string() }
    }
}

impl Refusal {
    pub fn invalid(field: &str, why: impl Display) -> Self {
        Code::InvalidArgument.because(format_args!("{field}: {why}"))
    }
}

impl From<anyhow::Error> for Refusal {
    fn from(error: anyhow::Error) -> Self {
        Code::Internal.because(format_args!("{error:#}"))
    }
}

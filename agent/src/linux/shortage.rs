//! Recognizes errors that mean that the process or the node has run out of a resource. Such errors are temporary, and
//! are no evidence about a daemon.

const CODES: [i32; 5] = [libc::EMFILE, libc::ENFILE, libc::ENOMEM, libc::EAGAIN, libc::ETOOMANYREFS];

/// Matches the text of the root cause, because a helper's error keeps only its text.
pub fn is_shortage(error: &anyhow::Error) -> bool {
    let cause = error.root_cause().to_string();
    CODES.iter().any(|code| cause.ends_with(&format!("(os error {code})")))
}

#[cfg(test)]
mod tests {
    use super::*;
    use rustix::io::Errno;

    #[test]
    fn a_shortage_is_known_by_its_root_cause_even_as_text() {
        let error = anyhow::Error::from(Errno::MFILE).context("cannot open it");
        assert!(is_shortage(&error) && is_shortage(&anyhow::anyhow!("{error:#}")));
        assert!(!is_shortage(&anyhow::Error::from(Errno::NOENT).context("cannot open (os error 24)")));
    }
}

//! Tells the errors of a process or a node that has run out of something. They pass, and say nothing of a daemon.

const CODES: [i32; 5] = [libc::EMFILE, libc::ENFILE, libc::ENOMEM, libc::EAGAIN, libc::ETOOMANYREFS];

/// It goes by the root cause's text, which is all that a helper's error keeps.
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

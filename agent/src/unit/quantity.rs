//! Quantities as Kubernetes writes them: `64Mi`, `1G`, `0.5`, `500m`, `12e6`.

const BINARY: [&str; 6] = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
const DECIMAL: [(&str, i32); 10] =
    [("n", -9), ("u", -6), ("m", -3), ("", 0), ("k", 3), ("M", 6), ("G", 9), ("T", 12), ("P", 15), ("E", 18)];

/// Reads an amount of memory, rounding a fraction of a byte up.
pub fn parse_bytes(text: &str) -> Result<u64, String> {
    let (number, suffix) = split(text);
    // Docker and the JVM write megabytes this way, so it is hardly ever meant as Kubernetes reads it.
    if suffix == "m" {
        return Err(format!("{text:?} means thousandths of a byte; did you mean {number}Mi?"));
    }
    scaled(number, suffix, 0).ok_or_else(|| {
        let letters = Some(suffix.trim()).filter(|suffix| suffix.chars().all(char::is_alphabetic));
        let first = letters.and_then(|letters| letters.chars().next()).map(|c| c.to_ascii_uppercase());
        match BINARY.iter().find(|unit| unit.chars().next() == first && scaled(number, unit, 0).is_some()) {
            Some(unit) => format!("{text:?} is not a quantity; did you mean {number}{unit}?"),
            None => format!("{text:?} is not an amount of memory; write it like 64Mi, 1G or 1048576"),
        }
    })
}

/// Reads an amount of CPU as thousandths of a core, rounding up.
pub fn parse_millis(text: &str) -> Result<u64, String> {
    let (number, suffix) = split(text);
    let means_memory =
        BINARY.contains(&suffix) || DECIMAL.iter().any(|(unit, power)| *unit == suffix && *power > 0);
    scaled(number, suffix, 3)
        .filter(|_| !means_memory)
        .ok_or_else(|| format!("{text:?} is not an amount of CPU; write it like 500m, 0.5 or 2"))
}

/// Shows bytes in the largest unit that they fill, with a decimal unless they fill it evenly.
pub fn show_bytes(bytes: u64) -> String {
    let units = BINARY.iter().zip(1..).map(|(unit, power)| (unit, 1_u64 << (10 * power)));
    match units.take_while(|(_, size)| bytes >= *size).last() {
        Some((unit, size)) if bytes.is_multiple_of(size) => format!("{}{unit}", bytes / size),
        Some((unit, size)) => format!("{:.1}{unit}", bytes as f64 / size as f64),
        None => bytes.to_string(),
    }
}

pub fn show_millis(millis: u64) -> String {
    if millis.is_multiple_of(1000) { (millis / 1000).to_string() } else { format!("{millis}m") }
}

fn split(text: &str) -> (&str, &str) {
    let text = text.trim();
    let text = text.strip_prefix('+').unwrap_or(text);
    text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()))
}

/// The quantity times ten to the `shift`, in whole numbers throughout so that nothing is lost.
fn scaled(number: &str, suffix: &str, shift: i32) -> Option<u64> {
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    let (factor, exponent) = if let Some(index) = BINARY.iter().position(|unit| *unit == suffix) {
        (1_u128 << (10 * (index + 1)), 0)
    } else if let Some((_, exponent)) = DECIMAL.iter().find(|(unit, _)| *unit == suffix) {
        (1, *exponent)
    } else {
        (1, i32::from(suffix.strip_prefix(['e', 'E'])?.parse::<i8>().ok()?))
    };
    let exponent = exponent + shift - i32::try_from(fraction.len()).ok()?;
    let (value, power) = (digits.checked_mul(factor)?, 10_u128.checked_pow(exponent.unsigned_abs())?);
    u64::try_from(if exponent < 0 { value.div_ceil(power) } else { value.checked_mul(power)? }).ok()
}

/// In its largest unit of which there are at least two, as in `90s` and `47h`.
pub fn show_age(age: std::time::Duration) -> String {
    let seconds = age.as_secs();
    let units = [(24 * 60 * 60, 'd'), (60 * 60, 'h'), (60, 'm')];
    let (length, letter) = units.into_iter().find(|(length, _)| seconds >= 2 * length).unwrap_or((1, 's'));
    format!("{}{letter}", seconds / length)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_age_is_one_number() {
        let ages = [0, 119, 120, 7199, 172_799, 172_800].map(std::time::Duration::from_secs);
        assert_eq!(ages.map(show_age), ["0s", "119s", "2m", "119m", "47h", "2d"]);
    }

    #[test]
    fn memory_is_read_as_kubernetes_reads_it() {
        let cases = [
            ("64Mi", 64 << 20),
            ("1G", 1_000_000_000),
            ("1.5Gi", 3 << 29),
            (".5Ki", 512),
            ("129e6", 129_000_000),
            ("1E", 1_000_000_000_000_000_000),
            ("+4k", 4000),
            ("1048576", 1 << 20),
            ("0.1", 1),
        ];
        for (text, bytes) in cases {
            assert_eq!(parse_bytes(text), Ok(bytes), "{text}");
        }
    }

    #[test]
    fn other_tools_spellings_of_memory_get_a_hint() {
        for (text, hint) in
            [("64m", "64Mi?"), ("64MB", "64Mi?"), ("2g", "2Gi?"), ("1 GiB", "1Gi?"), ("512K", "512Ki?")]
        {
            assert!(parse_bytes(text).unwrap_err().ends_with(hint), "{text}");
        }
        for text in ["", "Mi", "-1", "1,5Gi", "1.2.3", "99Ei", "1e99"] {
            assert!(parse_bytes(text).unwrap_err().contains("like 64Mi"), "{text}");
        }
    }

    #[test]
    fn cpu_is_read_in_thousandths() {
        for (text, millis) in [("500m", 500), ("0.5", 500), ("2", 2000), ("0.0001", 1), ("250000u", 250)] {
            assert_eq!(parse_millis(text), Ok(millis), "{text}");
        }
        for text in ["500M", "1Gi", "50%", "0,5", ""] {
            assert!(parse_millis(text).is_err(), "{text}");
        }
    }

    #[test]
    fn amounts_are_shown_as_they_are_written() {
        assert_eq!([512, 64 << 20, 3 << 29].map(show_bytes), ["512", "64Mi", "1.5Gi"]);
        assert_eq!([500, 2000].map(show_millis), ["500m", "2"]);
    }

    proptest::proptest! {
        #[test]
        fn no_text_panics(text in r"[0-9.+eE\-]{0,45}\PC{0,3}") {
            let _ = (parse_bytes(&text), parse_millis(&text));
        }
    }
}

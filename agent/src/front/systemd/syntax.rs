//! Parses values in systemd's syntax: sizes, times, percentages, booleans and quoted words.

use std::time::Duration;

const SECOND: u64 = 1_000_000;
const DAY: u64 = 24 * 3600 * SECOND;
const SIZES: [(&str, u64); 7] = [
    ("B", 1),
    ("K", 1 << 10),
    ("M", 1 << 20),
    ("G", 1 << 30),
    ("T", 1 << 40),
    ("P", 1 << 50),
    ("E", 1 << 60),
];
const TIMES: [(&str, u64); 9] = [
    ("usec us µs μs", 1),
    ("msec ms", 1000),
    ("seconds second sec s", SECOND),
    ("minutes minute min m", 60 * SECOND),
    ("hours hour hr h", 3600 * SECOND),
    ("days day d", DAY),
    ("weeks week w", 7 * DAY),
    ("months month M", 2_629_800 * SECOND),
    ("years year y", 31_557_600 * SECOND),
];

/// A size in bytes. `1K` is 1,024.
pub fn size(text: &str) -> Option<u64> {
    sum(text, 1, &SIZES)
}

/// A time span. A number without a unit is in seconds.
pub fn time(text: &str) -> Option<Duration> {
    sum(text, SECOND, &TIMES).map(Duration::from_micros)
}

/// The share of `whole` that `text` gives.
pub fn percentage(text: &str, whole: u64) -> Option<u64> {
    let signs = [("%", 100), ("‰", 1000), ("‱", 10_000)];
    let (number, parts) =
        signs.into_iter().find_map(|(sign, parts)| Some((text.strip_suffix(sign)?, parts)))?;
    Some(scaled(number, whole)? / parts)
}

pub fn boolean(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "yes" | "y" | "true" | "t" | "on" => Some(true),
        "0" | "no" | "n" | "false" | "f" | "off" => Some(false),
        _ => None,
    }
}

/// Adds up terms like `1min 30s`. The names of each unit are separated by spaces.
fn sum(text: &str, default_factor: u64, units: &[(&str, u64)]) -> Option<u64> {
    let mut rest = Some(text.trim()).filter(|text| !text.is_empty())?;
    let mut total = 0_u64;
    while !rest.is_empty() {
        let (number, after) =
            rest.split_at(rest.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(rest.len()));
        let after = after.trim_start();
        let (unit, after) = after.split_at(after.find(|c: char| !c.is_alphabetic()).unwrap_or(after.len()));
        let factor = match unit {
            "" => default_factor,
            _ => units.iter().find(|(names, _)| names.split(' ').any(|name| name == unit))?.1,
        };
        (total, rest) = (total.checked_add(scaled(number, factor)?)?, after.trim_start());
    }
    Some(total)
}

fn scaled(number: &str, factor: u64) -> Option<u64> {
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits =
        Some(format!("{whole}{fraction}")).filter(|digits| digits.bytes().all(|c| c.is_ascii_digit()))?;
    let product = digits.parse::<u128>().ok()?.checked_mul(factor.into())?;
    (product / 10_u128.checked_pow(fraction.len().try_into().ok()?)?).try_into().ok()
}

/// Splits at white space outside quotes, and reads C's escapes. `None` for a `;` that ends a command.
pub fn words(text: &str) -> Result<Vec<Option<String>>, &'static str> {
    let mut words = Vec::new();
    let mut rest = text.trim_start();
    while !rest.is_empty() {
        let is_separator = rest.split_whitespace().next() == Some(";");
        let (word, after) = word(rest)?;
        words.push((!is_separator).then_some(word));
        rest = after.trim_start();
    }
    Ok(words)
}

fn word(text: &str) -> Result<(String, &str), &'static str> {
    let mut bytes = Vec::new();
    let mut quote = None;
    let mut characters = text.chars();
    while let Some(character) = characters.next() {
        match character {
            '\\' => {
                let (escaped, rest) = escape(characters.as_str());
                bytes.extend(escaped);
                characters = rest.chars();
            }
            '\'' | '"' if quote.is_none_or(|open| open == character) => quote = quote.xor(Some(character)),
            _ if character.is_whitespace() && quote.is_none() => break,
            _ => bytes.extend(character.to_string().bytes()),
        }
    }
    let word = String::from_utf8(bytes).map_err(|_| "has an escape that is not UTF-8")?;
    quote.map_or(Ok((word, characters.as_str())), |_| Err("has a quote that is not closed"))
}

/// Decodes the text after a backslash, and returns the bytes and the remaining text. An unknown escape is kept as
/// written.
fn escape(text: &str) -> (Vec<u8>, &str) {
    let number = |from: usize, digits: usize, radix: u32| {
        let digits =
            text.get(from..from + digits).filter(|digits| digits.chars().all(|c| c.is_digit(radix)))?;
        Some((u32::from_str_radix(digits, radix).ok()?, &text[from + digits.len()..]))
    };
    let byte = |(value, rest)| Some((vec![u8::try_from(value).ok()?], rest));
    let letter = |(value, rest)| Some((char::from_u32(value)?.to_string().into_bytes(), rest));
    let simple = |code: u8| Some((vec![code], &text[1..]));
    let known = match text.bytes().next() {
        Some(b'x') => number(1, 2, 16).and_then(byte),
        Some(b'0'..=b'7') => number(0, 3, 8).and_then(byte),
        Some(b'u') => number(1, 4, 16).and_then(letter),
        Some(b'U') => number(1, 8, 16).and_then(letter),
        Some(b's') => simple(b' '),
        Some(same @ (b'\\' | b'"' | b'\'' | b';')) => simple(same),
        Some(name) => {
            b"abtnvfr".iter().zip(7..).find(|(known, _)| **known == name).and_then(|(_, code)| simple(code))
        }
        None => None,
    };
    known.unwrap_or_else(|| {
        let (first, rest) = text.split_at(text.chars().next().map_or(0, char::len_utf8));
        (format!("\\{first}").into_bytes(), rest)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn amounts_have_systemds_units() {
        assert_eq!(["64M", "1.5K", "1G 512M", "7", "64Mi", "64m", "", "-1", "16E"].map(size), {
            [Some(64 << 20), Some(1536), Some(1536 << 20), Some(7), None, None, None, None, None]
        });
        let millis = |text| time(text).map(|time| time.as_millis());
        assert_eq!(["20", "1min 30s", "2 m", "1s500ms", "0.25", "5x"].map(millis), {
            [Some(20_000), Some(90_000), Some(120_000), Some(1500), Some(250), None]
        });
        assert_eq!(
            ["12.5%", "250%", "5‰", "5"].map(|text| percentage(text, 1000)),
            [Some(125), Some(2500), Some(5), None]
        );
    }

    #[test]
    fn words_are_quoted_and_escaped_as_in_a_unit_file() {
        let found = words(r#"a "b 'c'" d\x20\101\s\t\u00e9 \q \; ; ";" """#).unwrap();
        let expected = ["a", "b 'c'", "d A \té", r"\q", ";", "-", ";", ""];
        assert_eq!(found.iter().map(|word| word.as_deref().unwrap_or("-")).collect::<Vec<_>>(), expected);
        assert!(words("'a").is_err() && words(r"\xff").is_err());
    }
}

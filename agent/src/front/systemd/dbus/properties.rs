//! Applies the typed properties of `StartTransientUnit` to a `Draft`.

use crate::front::systemd::draft::{Command, Draft, unsupported};
use crate::unit::Refusal;
use std::path::Path;
use zbus::Variant;

pub fn apply(draft: &mut Draft, name: &str, value: Variant<'_>) -> Result<(), Refusal> {
    let mistyped = |_| Refusal::invalid(name, "has the wrong D-Bus type; use the type that systemd takes");
    let infinite = |number: u64, text: String| if number == u64::MAX { "infinity".to_owned() } else { text };
    let (name, text) = match (name, value) {
        ("ExecStart" | "ExecStop" | "ExecStopPost", value) => {
            if *value.value_signature() != "a(sasb)" {
                return Err(mistyped(zbus::Error::Unsupported));
            }
            let given = Vec::<(String, Vec<String>, bool)>::try_from(value).map_err(mistyped)?;
            let commands = given.into_iter().map(|given| command(name, given)).collect::<Result<_, _>>()?;
            draft.set_commands(name, commands);
            return Ok(());
        }
        ("Environment", value) => return draft.set_variables(value.try_into().map_err(mistyped)?),
        ("CPUQuotaPerSecUSec", Variant::U64(micros)) => {
            ("CPUQuota".to_owned(), infinite(micros, format!("{}‱", micros / 100)))
        }
        (_, Variant::U64(micros)) if name.ends_with("USec") => {
            (name.replace("USec", "Sec"), infinite(micros, format!("{micros}us")))
        }
        (_, Variant::U32(scale)) if name.ends_with("Scale") => {
            let parts = (u64::from(scale) * 10_000).div_ceil(u32::MAX.into());
            (name.replace("Scale", ""), format!("{parts}‱"))
        }
        (_, Variant::U64(number)) => (name.to_owned(), infinite(number, number.to_string())),
        (_, Variant::U32(number)) => (name.to_owned(), number.to_string()),
        (_, Variant::I32(number)) => (name.to_owned(), number.to_string()),
        (_, Variant::Bool(flag)) => (name.to_owned(), flag.to_string()),
        (_, Variant::Str(text)) => (name.to_owned(), text.to_string()),
        _ => return Err(unsupported(name)),
    };
    draft.assign(&name, &text)
}

/// The policy identifies a program by its path, so `argv[0]` may not name another program.
fn command(
    name: &str,
    (path, mut argv, ignores_failure): (String, Vec<String>, bool),
) -> Result<Command, Refusal> {
    match argv.first_mut() {
        Some(first) if Path::new(first).file_name() == Path::new(&path).file_name() => *first = path,
        _ => {
            return Err(Refusal::invalid(
                name,
                "its first argument is not its program's name; make the two the same",
            ));
        }
    }
    Ok(Command { argv, ignores_failure })
}

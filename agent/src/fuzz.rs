//! Fuzzes our own parsers with mutations of real input, for a bounded time. No parser may panic, nor may the checks
//! that run on accepted input.
//!
//! `MOUNTWARDEN_FUZZ_SECONDS` sets the time for each test, and `MOUNTWARDEN_SEED` varies the input. Add the input of
//! a failure to the samples.

use crate::commands::systemd_run;
use crate::front::systemd::draft::Draft;
use crate::front::systemd::{dbus, drop_ins, run_socket};
use crate::linux::mount_table;
use crate::unit::{FuseOptions, Grant, mount_options, variables};
use clap::Parser;
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::time::{Duration, Instant};
use zbus::{Message, Variant};

const PIECES: &str = "\\ \\x \\u \\7 $ ${ } : % ‰ ‱ é \" ' ; = , . - @ \0 \n \r [ ] 0 18446744073709551615 99999999999999999999999999999999999999 infinity E y";
const PROPERTIES: [&str; 14] = [
    "MemoryMax=1.5G 2M",
    "MemoryHigh=10.5%",
    "CPUQuota=250%",
    "CPUShares=1024",
    "TasksMax=5‰",
    "TimeoutSec=1min 30s",
    "RestartSec=0.5",
    "StartLimitBurst=3",
    "Restart=always",
    "KillSignal=SIGINT",
    "Environment=\"A=b c\" D=\\x41\\u00e9",
    "ExecStopPost=-:/bin/umount -l '/a b' ; /bin/b $A ${D} \\;",
    "TTYPath=/dev/pts/3",
    "StandardOutput=tty",
];

fn fuzz(samples: &[impl AsRef<[u8]>], parse: impl Fn(&[u8])) {
    let setting = |name, default| std::env::var(name).map_or(default, |text| text.parse::<u64>().unwrap());
    let seed = setting("MOUNTWARDEN_SEED", 1).to_le_bytes().repeat(4);
    let mut random = TestRng::from_seed(RngAlgorithm::ChaCha, &seed);
    let began = Instant::now();
    let mut random_below = |bound: usize| usize::try_from(random.next_u32()).unwrap() % bound;
    let pieces: Vec<&[u8]> = PIECES.split(' ').chain([" "]).map(str::as_bytes).collect();
    while began.elapsed() < Duration::from_secs(setting("MOUNTWARDEN_FUZZ_SECONDS", 1)) {
        let mut input = samples[random_below(samples.len())].as_ref().to_vec();
        for _ in 0..random_below(5) {
            let start = random_below(input.len() + 1);
            let other = samples[random_below(samples.len())].as_ref();
            let (cut, added) = match random_below(5) {
                0 => (random_below(8), Vec::new()),
                1 => (1, vec![u8::try_from(random_below(256)).unwrap()]),
                2 => (0, other[random_below(other.len())..].to_vec()),
                _ => (random_below(2), pieces[random_below(pieces.len())].to_vec()),
            };
            input.splice(start..input.len().min(start + cut), added);
        }
        let parsed = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| parse(&input)));
        assert!(parsed.is_ok(), "the input was b\"{}\"", input.escape_ascii());
    }
}

fn finish(draft: Draft) {
    let _ = draft.terminal();
    if let Ok(start) = draft.finish(&Grant::default(), "a.service") {
        let _ = start.spec.check().and(start.secrets.check(&start.spec));
        let values = start.secrets.variables(start.spec.program().unwrap());
        start.spec.commands().for_each(|argv| _ = variables::expand(argv, &values));
    }
}

#[test]
fn command_lines() {
    let samples =
        PROPERTIES.map(|property| format!("systemd-run\n--unit=a b\n-E\nA=1\n-Gp{property}\n--\n/bin/a\n$A"));
    fuzz(
        &[&samples[..], &["systemd-run\n--scope\n--description=a\nmount\n-t\nnfs".to_owned()]].concat(),
        |input| {
            let words = input
                .split(|byte| *byte == b'\n' || *byte == 0)
                .map(|word| OsString::from_vec(word.to_vec()));
            if let Ok(Ok(request)) =
                systemd_run::Arguments::try_parse_from(words).map(|given| given.request("/bin/a".as_ref()))
            {
                let _ =
                    run_socket::translate(request, &Grant::default(), true).map(|start| start.spec.check());
            }
        },
    );
}

#[test]
fn properties_and_drop_ins() {
    let samples =
        PROPERTIES.map(|property| format!("[Service]\n# a\nExecStart=/bin/a \\\n %n $A\n{property}\n"));
    fuzz(&samples, |input| {
        let mut draft = Draft::default();
        let _ = drop_ins::parse(&String::from_utf8_lossy(input), "a.service", &mut draft);
        finish(draft);
    });
}

#[test]
fn typed_properties() {
    let given = vec![
        ("ExecStart", Variant::from(vec![("/bin/a", vec!["/bin/a", "$A"], true)])),
        ("Environment", vec!["A=b"].into()),
        ("RestartUSec", 5_u64.into()),
        ("CPUQuotaPerSecUSec", 500_000_u64.into()),
        ("MemoryMaxScale", 5_u32.into()),
    ];
    let message = Message::method_call("/", "Start").build(&given).unwrap();
    fuzz(&[message.data().to_vec()], |input| {
        let Ok(message) = Message::from_parts(input.to_vec(), &mut Vec::new()) else { return };
        let body = message.body();
        let mut draft = Draft::default();
        for (name, value) in body.deserialize::<Vec<(&str, Variant<'_>)>>().unwrap_or_default() {
            let _ = dbus::apply_property(&mut draft, name, value);
        }
        finish(draft);
    });
}

#[test]
fn escaping_always_prevents_variable_expansion() {
    fuzz(&["/bin/a $A ${A}x $$ ${A:-b} a$ ${"], |input| {
        let text = String::from_utf8_lossy(input);
        let argv: Vec<String> = text.split(' ').map(String::from).collect();
        let values = BTreeMap::from([("A".to_owned(), text.to_string())]);
        variables::expand(&argv, &values);
        assert_eq!(variables::expand(&variables::escape(argv.clone()), &values), argv);
    });
}

#[test]
fn mount_options_and_the_mount_table() {
    let line = r"36 35 0:47 /a//deleted /b\040c ro,nosuid shared:3 master:1 - fuse.s3fs s3fs rw,user_id=7";
    fuzz(&[line, r#"ro,fsname=a\,b,context="c,d",max_read=4096"#], |input| {
        mount_table::parse(input)
            .iter()
            .for_each(|entry| _ = (entry.is_fuse(), entry.super_option("user_id")));
        let text = String::from_utf8_lossy(input);
        let _ = mount_options::for_kernel(&text);
        if let Ok(options) = FuseOptions::parse_safe(&text) {
            assert!(options.flags.contains(mount_options::SAFE_FLAGS));
        }
    });
}

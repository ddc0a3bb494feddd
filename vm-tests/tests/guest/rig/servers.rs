//! Real servers on the guest's loopback, with made-up keys.

use super::*;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};

/// `rclone serve s3`, with one bucket.
pub struct S3 {
    pub address: String,
    /// The folder that holds the bucket's objects.
    pub bucket: String,
    _server: Process,
}

impl S3 {
    pub const KEY_ID: &str = "made-up-id";
    pub const KEY: &str = "made-up-key";

    pub fn start() -> Self {
        Self::start_with("")
    }

    pub fn start_with(flags: &str) -> Self {
        let (root, address) = (format!("{}/s3", Node::SCRATCH), free_address());
        fs::create_dir_all(format!("{root}/bucket")).unwrap();
        let keys = format!("{},{}", Self::KEY_ID, Self::KEY);
        let mut command = Command::new("rclone");
        command.args([
            "serve",
            "s3",
            &root,
            "--config=",
            "--addr",
            &address,
            "--auth-key",
            &keys,
            "--dir-cache-time=0s",
        ]);
        command.args(flags.split_whitespace());
        Self { _server: listening(&mut command, &address), bucket: format!("{root}/bucket"), address }
    }

    /// The options of `mountwarden mount` that point rclone's remote `store:` at this server.
    pub fn rclone_options(&self) -> String {
        let endpoint = format!("ENDPOINT=http://{}", self.address);
        let keys = [format!("ACCESS_KEY_ID={}", Self::KEY_ID), format!("SECRET_ACCESS_KEY={}", Self::KEY)];
        let settings = ["TYPE=s3", "PROVIDER=Rclone", "ENV_AUTH=false", &endpoint, &keys[0], &keys[1]];
        settings.map(|setting| format!("--env RCLONE_CONFIG_STORE_{setting}")).join(" ")
            + " --env RCLONE_CONFIG="
    }

    pub fn s3fs_flags(&self) -> String {
        format!("-o url=http://{},use_path_request_style,nocopyapi", self.address)
    }

    /// From now on clients reach it through a link that uploads this many bytes a second.
    pub fn slow_down(&mut self, bytes_per_second: u32) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = std::mem::replace(&mut self.address, listener.local_addr().unwrap().to_string());
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let Ok(server) = TcpStream::connect(&server) else { return };
                relay(client.try_clone().unwrap(), server.try_clone().unwrap(), bytes_per_second);
                relay(server, client, u32::MAX);
            }
        });
    }
}

fn relay(mut from: TcpStream, mut to: TcpStream, bytes_per_second: u32) {
    std::thread::spawn(move || {
        let mut buffer = [0; 16 << 10];
        while let Ok(length @ 1..) = from.read(&mut buffer)
            && to.write_all(&buffer[..length]).is_ok()
        {
            std::thread::sleep(Duration::from_secs(length as u64) / bytes_per_second);
        }
        let _ = to.shutdown(Shutdown::Both);
    });
}

pub fn free_address() -> String {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string()
}

/// Starts a server, and waits until it listens.
pub fn listening(command: &mut Command, address: &str) -> Process {
    let mut server = Process::spawn(command.stdout(Stdio::null()).stderr(Stdio::null()));
    wait_until("a server to listen", || {
        assert!(server.is_running(), "{command:?} ended");
        TcpStream::connect(address).is_ok()
    });
    server
}

//! Real servers on the guest's loopback, with made-up keys.

use super::*;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, RwLock};

/// `rclone serve s3`, with one bucket.
pub struct S3 {
    pub address: String,
    /// The folder that holds the bucket's objects.
    pub bucket: String,
    scheme: &'static str,
    server: Option<Process>,
}

impl S3 {
    pub const KEY_ID: &str = "made-up-id";
    pub const KEY: &str = "made-up-key";
    pub const CA: &str = "/var/scratch/ca.pem";
    /// Keeps the directory cache short, because tests change the bucket's folder directly. With 0s, the server can spin
    /// on a whole core after an upload.
    pub const FRESH_LISTINGS: &str = "--dir-cache-time=20ms";

    pub fn start() -> Self {
        Self::start_at(free_address(), [Self::KEY_ID, Self::KEY], "")
    }

    /// Starts the server under the host name `name`, with a certificate from `CA`.
    pub fn start_with_tls(name: &str) -> Self {
        let key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2";
        sh(&format!(
            "mkdir -p /var/scratch; cd /var/scratch
             openssl req -x509 {key} -keyout ca.key -out ca.pem -subj /CN=test-ca
             openssl req -x509 {key} -keyout s3.key -out s3.pem -subj /CN=s3 -CA ca.pem -CAkey ca.key -addext subjectAltName=DNS:{name}"
        ));
        let s3 = Self::start_at(
            free_address(),
            [Self::KEY_ID, Self::KEY],
            "--cert /var/scratch/s3.pem --key /var/scratch/s3.key",
        );
        Self { address: s3.address.replace("127.0.0.1", name), scheme: "https", ..s3 }
    }

    fn start_at(address: String, [id, key]: [&str; 2], flags: &str) -> Self {
        let root = format!("{}/s3", Node::SCRATCH);
        fs::create_dir_all(format!("{root}/bucket")).unwrap();
        let words = format!(
            "serve s3 {root} --config= --addr {address} --auth-key {id},{key} {} {flags}",
            Self::FRESH_LISTINGS
        );
        let server = Some(listening(Command::new("rclone").args(words.split_whitespace()), &address));
        Self { server, bucket: format!("{root}/bucket"), address, scheme: "http" }
    }

    pub fn go_down(&mut self) {
        self.server = None;
    }

    /// Restarts the server with another pair of keys.
    pub fn accept_only(&mut self, keys: [&str; 2]) {
        self.go_down();
        *self = Self::start_at(self.address.clone(), keys, "");
    }

    pub fn url(&self) -> String {
        format!("{}://{}", self.scheme, self.address)
    }

    /// The options of `mountwarden mount` that point rclone's remote `store:` at this server.
    pub fn rclone_options(&self) -> String {
        let endpoint = format!("ENDPOINT={}", self.url());
        let keys = [format!("ACCESS_KEY_ID={}", Self::KEY_ID), format!("SECRET_ACCESS_KEY={}", Self::KEY)];
        let settings = ["TYPE=s3", "PROVIDER=Rclone", "ENV_AUTH=false", &endpoint, &keys[0], &keys[1]];
        settings.map(|setting| format!("--env RCLONE_CONFIG_STORE_{setting}")).join(" ")
            + " --env RCLONE_CONFIG="
    }

    pub fn s3fs_flags(&self) -> String {
        format!("-o url={},use_path_request_style,nocopyapi", self.url())
    }

    /// Routes clients through a proxy that limits uploads to `bytes_per_second`. While the returned lock is held for
    /// writing, only small requests pass.
    pub fn slow_down(&mut self, bytes_per_second: u32) -> Arc<RwLock<()>> {
        let gate = Arc::<RwLock<()>>::default();
        let links_gate = Arc::clone(&gate);
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = std::mem::replace(&mut self.address, listener.local_addr().unwrap().to_string());
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let Ok(server) = TcpStream::connect(&server) else { return };
                relay(
                    client.try_clone().unwrap(),
                    server.try_clone().unwrap(),
                    bytes_per_second,
                    Arc::clone(&links_gate),
                );
                relay(server, client, u32::MAX, Arc::default());
            }
        });
        gate
    }
}

fn relay(mut from: TcpStream, mut to: TcpStream, bytes_per_second: u32, gate: Arc<RwLock<()>>) {
    std::thread::spawn(move || {
        let mut buffer = [0; 16 << 10];
        while let Ok(length @ 1..) = from.read(&mut buffer)
            && to.write_all(&buffer[..length]).is_ok()
        {
            std::thread::sleep(Duration::from_secs(length as u64) / bytes_per_second);
            if length > 4096 {
                drop(gate.read());
            }
        }
        let _ = to.shutdown(Shutdown::Both);
    });
}

/// The kernel's NFS server, exporting one folder to loopback.
pub struct Nfs(Vec<Process>);

impl Nfs {
    pub const EXPORT: &str = "/var/scratch/export";

    pub fn start() -> Self {
        let server = Self::start_with(Vec::new(), "-N3", "-V4");
        sh("echo Y > /proc/fs/nfsd/v4_end_grace");
        server
    }

    pub fn start_version_3() -> Self {
        sh("mkdir -p /run/rpcbind");
        Self::start_with(vec![listening(Command::new("rpcbind").arg("-f"), "127.0.0.1:111")], "-N4", "-V3")
    }

    fn start_with(mut services: Vec<Process>, without: &str, with: &str) -> Self {
        mount_tmpfs(Self::EXPORT, c"");
        sh(&format!(
            "modprobe nfsd; mount -t nfsd none /proc/fs/nfsd; exportfs -o rw,fsid=0,no_root_squash,insecure 127.0.0.1:{}",
            Self::EXPORT
        ));
        let has_rpcbind = !services.is_empty();
        services.push(Process::spawn(
            Command::new("rpc.mountd").args(["--foreground", "-N2", without]).stderr(Stdio::null()),
        ));
        wait_until("mountd", || !has_rpcbind || sh("rpcinfo -p").contains("mountd"));
        sh(&format!("rpc.nfsd --host 127.0.0.1 {without} {with} --grace-time 10 --lease-time 10 2"));
        Self(services)
    }
}

impl Drop for Nfs {
    fn drop(&mut self) {
        // Unmount the clients first. They cannot be unmounted once the server is gone.
        for mount in mounts().iter().rev().filter(|mount| matches!(mount.kind.as_str(), "nfs" | "nfs4")) {
            let _ = rustix::mount::unmount(&mount.point, rustix::mount::UnmountFlags::DETACH);
        }
        drop(self.0.pop());
        sh("rpc.nfsd 0; exportfs -ua; umount -l /proc/fs/nfsd");
    }
}

/// OpenSSH's server, which lets root in with `KEY`.
pub struct Sshd {
    pub address: String,
    _server: Process,
}

impl Sshd {
    pub const KEY: &str = "/var/scratch/key";

    pub fn start() -> Self {
        sh(&format!("mkdir -p /run/sshd {}; ssh-keygen -q -t ed25519 -N '' -f {}", Node::SCRATCH, Self::KEY));
        let address = free_address();
        let flags =
            format!("-D -oListenAddress={address} -oAuthorizedKeysFile={}.pub -oStrictModes=no", Self::KEY);
        Self { _server: listening(Command::new("/usr/sbin/sshd").args(flags.split(' ')), &address), address }
    }
}

/// A DNS server on `address` that resolves one name, to loopback.
pub fn resolver(address: &str, name: &str) -> Process {
    let flags = format!(
        "-k -C /dev/null --no-resolv --bind-interfaces --listen-address {address} --local /#/ --host-record {name},127.0.0.1"
    );
    listening(Command::new("dnsmasq").args(flags.split(' ')), &format!("{address}:53"))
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

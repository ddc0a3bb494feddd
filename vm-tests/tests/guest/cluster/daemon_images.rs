//! Runtimes that the chart makes from a vendor's image.

use super::volumes::*;

const RUNTIME_LABEL: &str = "mountwarden-runtime";

/// Imports an image of Debian's squashfuse whose CA bundle holds `content`, and returns its name. The image has no shell. Its
/// daemon is found only by its variables, and belongs to its own user.
fn vendor_image(tag: &str, content: &str) -> String {
    let name = format!("localhost/vendor:{tag}");
    let config = json!({
        "architecture": "amd64",
        "os": "linux",
        "config": {
            "User": "1000",
            "Entrypoint": ["/no-such-entrypoint"],
            "Cmd": ["--no-such-flag"],
            "Env": ["PATH=/opt/vendor/bin", "LD_LIBRARY_PATH=/opt/vendor/lib"],
        },
        "rootfs": { "type": "layers", "diff_ids": ["sha256:LAYER"] },
    });
    let manifest = json!([{ "Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"] }]);
    sh(&format!(
        r#"mkdir -p /var/scratch/{tag}/root; cd /var/scratch/{tag}/root
        layer=$(tar -xOf /payload/tenant.tar manifest.json | grep -o 'blobs/[^"]*' | tail -n 1)
        tar -xOf /payload/tenant.tar $layer | tar -x --exclude rclone
        mkdir -p opt/vendor/bin opt/vendor/lib etc/ssl/certs
        mv usr/bin/squashfuse opt/vendor/bin; mv image.sqfs $(find . -name 'libfuse3*') opt/vendor/lib
        rm -r usr/bin; echo {content} > etc/ssl/certs/ca-certificates.crt
        chown -R 1000 opt/vendor; chmod -R go= opt/vendor
        tar -cf ../layer.tar *; cd ..
        echo '{config}' | sed "s/LAYER/$(sha256sum < layer.tar | cut -c -64)/" > config.json
        echo '{manifest}' > manifest.json
        tar -c config.json manifest.json layer.tar | ctr -n k8s.io images import -
        cd /; rm -r /var/scratch/{tag}"#
    ));
    name
}

fn values(image: &str, program: &str) -> Value {
    let runtime = json!({ "image": image, "program": program, "extraFiles": ["/opt/vendor/lib/image.sqfs"] });
    let profile = json!({
        "runtime": "vendor",
        "program": "squashfuse",
        "user": 60917,
        "args": ["-f", "-oallow_other", "/opt/vendor/lib/image.sqfs", "$(MOUNTWARDEN_TARGET)"],
        "memory": { "default": "32Mi" },
    });
    json!({ "csi": { "runtimes": { "vendor": runtime }, "profiles": { "vendor": profile } } })
}

fn reader(name: &str) -> Pod {
    Pod::create(name, with_inline(json!({ "profile": "vendor" })))
}

#[test]
fn a_daemon_runs_from_its_vendors_image_and_a_bad_image_harms_neither_the_driver_nor_a_volume() {
    let [first_image, second_image] =
        [("1", "first"), ("2", "second")].map(|(tag, ca)| vendor_image(tag, ca));
    let Cluster { node } = &install(values(&first_image, "misspelt"), "");
    let driver = Pod::labelled(DRIVER_LABEL);
    let runtime_pods =
        || items(&format!("/api/v1/pods?labelSelector=app.kubernetes.io/name%3D{RUNTIME_LABEL}"));
    await_that("the pod's status to name the mistake", || {
        runtime_pods().iter().any(|pod| pod["status"].to_string().contains("is not in /opt/vendor/bin:"))
    });
    let early = reader("early");
    early.await_warning("there is no runtime vendor");

    helm("upgrade", values(&first_image, "squashfuse"), "").succeeds();
    let (provider, early) = (Pod::labelled(RUNTIME_LABEL), early.ready());
    let daemon = |pod: &Pod| node.pid(&pod.unit(node).name);
    let certificates =
        |pod: &Pod| read(format!("/proc/{}/root/etc/ssl/certs/ca-certificates.crt", daemon(pod)));
    let first_daemon = daemon(&early);
    assert_unprivileged(first_daemon, 60917);
    assert_eq!([early.sh("cat /data/file"), certificates(&early)], ["served", "first"]);

    helm("upgrade", values(&second_image, "/opt/vendor/bin/squashfuse"), "").succeeds();
    await_that("the old pod to go", || provider.object().is_null());
    Pod::labelled(RUNTIME_LABEL);
    node.cli("runtime remove vendor").succeeds();
    let late = reader("late").ready();
    assert_eq!([late.sh("cat /data/file"), certificates(&late)], ["served", "second"]);
    assert_eq!([early.sh("cat /data/file"), certificates(&early)], ["served", "first"]);
    assert_eq!((daemon(&early), Pod::labelled(DRIVER_LABEL).uid), (first_daemon, driver.uid));

    Pod::delete_all(&[early, late]);
    assert_no_volume_is_left(node);
    remove_release();
}

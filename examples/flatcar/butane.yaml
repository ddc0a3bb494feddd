# Installs the agent on Flatcar as a sysext. To render it:
#   butane --files-dir examples/flatcar examples/flatcar/butane.yaml
# Put in your server's URL, here and in mountwarden.conf. For arm64, replace x86-64.
variant: flatcar
version: 1.0.0
storage:
  files:
    - path: /opt/extensions/mountwarden/mountwarden-0.1.0-x86-64.raw
      mode: 0644
      contents:
        source: https://files.example.com/mountwarden/mountwarden-0.1.0-x86-64.raw
    # systemd 257 and later want the first name, and earlier versions the second.
    - path: /etc/sysupdate.mountwarden.d/mountwarden.transfer
      mode: 0644
      contents:
        local: mountwarden.conf
    - path: /etc/sysupdate.mountwarden.d/mountwarden.conf
      mode: 0644
      contents:
        local: mountwarden.conf
    - path: /etc/mountwarden.env
      mode: 0644
      contents:
        inline: |
          MOUNTWARDEN_MEMORY_BUDGET=1Gi
  links:
    # The image must be found under exactly this name.
    - path: /etc/extensions/mountwarden.raw
      target: /opt/extensions/mountwarden/mountwarden-0.1.0-x86-64.raw
      hard: false
systemd:
  units:
    - name: mountwarden-update.service
      contents: |
        [Unit]
        Wants=network-online.target
        After=network-online.target
        [Service]
        Type=oneshot
        ExecStart=/usr/lib/systemd/systemd-sysupdate --component=mountwarden update
    - name: mountwarden-update.timer
      enabled: true
      contents: |
        [Timer]
        OnCalendar=daily
        RandomizedDelaySec=4h
        [Install]
        WantedBy=timers.target

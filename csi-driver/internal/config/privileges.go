// The user and the capabilities of a profile's daemon.

package config

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
)

// User holds the host's IDs. The zero value is root.
type User struct {
	UID uint32 `yaml:"uid"`
	// GID defaults to UID.
	GID *uint32 `yaml:"gid"`
}

// UnmarshalYAML also takes a bare number as the uid.
func (u *User) UnmarshalYAML(decode func(any) error) error {
	type fields User
	if decode(&u.UID) == nil {
		return nil
	}
	if err := decode((*fields)(u)); err != nil {
		return fmt.Errorf("user: give a number, or {uid: NUMBER, gid: NUMBER}: %w", err)
	}
	return nil
}

// Capabilities are those that a root daemon keeps.
type Capabilities []string

var capabilityNames = strings.Fields(`AUDIT_CONTROL AUDIT_READ AUDIT_WRITE BLOCK_SUSPEND BPF CHECKPOINT_RESTORE CHOWN
	DAC_OVERRIDE DAC_READ_SEARCH FOWNER FSETID IPC_LOCK IPC_OWNER KILL LEASE LINUX_IMMUTABLE MAC_ADMIN MAC_OVERRIDE
	MKNOD NET_ADMIN NET_BIND_SERVICE NET_BROADCAST NET_RAW PERFMON SETFCAP SETGID SETPCAP SETUID SYSLOG SYS_ADMIN
	SYS_BOOT SYS_CHROOT SYS_MODULE SYS_NICE SYS_PACCT SYS_PTRACE SYS_RAWIO SYS_RESOURCE SYS_TIME SYS_TTY_CONFIG WAKE_ALARM`)

// Names returns the agent's spelling, such as CAP_SYS_ADMIN. Kubernetes omits the prefix, and other tools use
// lower case.
func (c Capabilities) Names() (names []string) {
	for _, name := range c {
		names = append(names, "CAP_"+bareCapability(name))
	}
	slices.Sort(names)
	return slices.Compact(names)
}

func bareCapability(name string) string {
	return strings.TrimPrefix(strings.ToUpper(strings.TrimSpace(name)), "CAP_")
}

func checkPrivileges(user User, capabilities Capabilities) error {
	switch {
	case user.UID == math.MaxUint32 || user.GID != nil && *user.GID == math.MaxUint32:
		return errors.New("user: give numbers below 4294967295")
	case user.UID == 0 && user.GID != nil && *user.GID != 0:
		return errors.New("user: has a gid but no uid; give both, or neither for root")
	case user.UID != 0 && len(capabilities) > 0:
		return errors.New("capabilities: only a root daemon can have capabilities; remove user or capabilities")
	}
	for _, name := range capabilities {
		if !slices.Contains(capabilityNames, bareCapability(name)) {
			return fmt.Errorf("capabilities: %.64q is not a capability; write it like SYS_ADMIN", name)
		}
	}
	if user.UID == 0 && capabilities != nil && !slices.Contains(capabilities.Names(), "CAP_SYS_ADMIN") {
		return errors.New("capabilities: root cannot mount without SYS_ADMIN; add that, or give the daemon a user")
	}
	return nil
}

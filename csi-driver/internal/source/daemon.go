package source

import (
	"errors"
	"fmt"

	"mountwarden.invalid/csi-driver/internal/config"
)

// Daemon is a volume that a profile's daemon serves.
type Daemon struct {
	ProfileName string
	Profile     config.Profile
	// Values are the profile's own attributes, normalized and with their defaults.
	Values      config.Values
	Limits      config.Limits
	ChargeToPod bool
}

func (Daemon) isSource() {}

func parseDaemon(settings *config.Config, volume Parameters, name string, given attributes) (Source, error) {
	profile, err := settings.Profile(name)
	if err != nil {
		return nil, err
	}
	daemon := Daemon{ProfileName: name, Profile: profile}
	if err := daemon.read(settings, volume, given); err != nil {
		return nil, fmt.Errorf("profile %s: %w", name, err)
	}
	return daemon, nil
}

func (d *Daemon) read(settings *config.Config, volume Parameters, given attributes) (err error) {
	if d.Profile.PersistentOnly && volume.Inline {
		return errors.New("is not allowed in an inline volume; ask the operator for a PersistentVolume")
	}
	if len(volume.MountOptions) > 0 {
		return errors.New("takes no mountOptions; use its attributes, and readOnly")
	}
	if d.Limits.Memory, err = given.takeSize("memory", d.Profile.Memory); err != nil {
		return err
	}
	d.Limits.Cache = d.Profile.CacheSize.Default
	if d.Profile.TakesCacheSize() {
		allowed := d.Profile.CacheSize
		// No budget covers the disk, so a pod's author may only lower the size.
		if volume.Inline {
			allowed.Max = allowed.Default
		}
		if d.Limits.Cache, err = given.takeSize("cacheSize", allowed); err != nil {
			return err
		}
	}
	if d.ChargeToPod, err = given.takeBool("chargeToPod", false); err != nil {
		return err
	}
	d.Values, err = settings.ResolveAttributes(d.Profile, given, volume.Inline)
	return err
}

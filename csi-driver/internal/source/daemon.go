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
	// KeepOpenFiles is the volume's own value, or nil if the profile's default applies.
	KeepOpenFiles *config.Pause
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
	if err := given.addOptions(d.Profile, volume.MountOptions); err != nil {
		return err
	}
	if err := d.readLimits(given, volume.Inline); err != nil {
		return err
	}
	if d.ChargeToPod, err = given.takeBool("chargeToPod", false); err != nil {
		return err
	}
	if text := d.takeOptional(given, "keepOpenFiles"); text != "" {
		pause, err := config.ParsePause(text)
		if err != nil {
			return fmt.Errorf("attribute keepOpenFiles: %w", err)
		}
		d.KeepOpenFiles = &pause
	}
	d.Values, err = settings.ResolveAttributes(d.Profile, given, volume.Inline)
	return err
}

// takeOptional leaves an attribute that the profile does not take, or defines itself.
func (d *Daemon) takeOptional(given attributes, name string) string {
	if !d.Profile.Takes(name) {
		return ""
	}
	return given.take(name)
}

func (d *Daemon) readLimits(given attributes, inline bool) (err error) {
	if d.Limits.Memory, err = given.takeSize("memory", d.Profile.Memory); err != nil {
		return err
	}
	cache, readCache := d.Profile.CacheSize, config.Sizes{Min: 1 << 20, Max: d.Profile.MaxReadCache}
	// No budget covers the disk, so a pod's author gets no more than the default size for each.
	if inline {
		cache.Max, readCache.Max = cache.Default, min(readCache.Max, cache.Default)
	}
	if d.Limits.Cache, err = cache.Choose(d.takeOptional(given, "cacheSize")); err != nil {
		return fmt.Errorf("attribute cacheSize: %w", err)
	}
	if text := d.takeOptional(given, "readCache"); text != "0" {
		if d.Limits.ReadCache, err = readCache.Choose(text); err != nil {
			return fmt.Errorf("attribute readCache: %w", err)
		}
	}
	return nil
}

package source

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"mountwarden.invalid/csi-driver/internal/config"
)

// KubernetesPrefix begins the keys that kubelet adds. Kubelet overwrites any that a pod's author wrote.
const KubernetesPrefix = "csi.storage.k8s.io/"

// attributes holds the attributes that have not been read yet. Any that remain at the end are unknown.
type attributes map[string]string

func newAttributes(all map[string]string) attributes {
	own := attributes{}
	for key, value := range all {
		if !strings.HasPrefix(key, KubernetesPrefix) && !strings.HasPrefix(key, "storage.kubernetes.io/") {
			// A YAML block scalar ends with a newline.
			own[key] = strings.TrimSpace(value)
		}
	}
	return own
}

// addOptions adds the attributes that a volume's mountOptions stand for.
func (a attributes) addOptions(profile config.Profile, options []string) error {
	if len(profile.MountOptions) == 0 && len(options) > 0 {
		return errors.New("takes no mountOptions; use its attributes, and readOnly")
	}
	added, err := profile.TranslateOptions(options)
	for _, name := range slices.Sorted(maps.Keys(added)) {
		if a[name] != "" && a[name] != added[name] {
			return fmt.Errorf("attribute %s has another value in mountOptions; keep one", name)
		}
		a[name] = added[name]
	}
	return err
}

func (a attributes) has(name string) bool {
	_, ok := a[name]
	return ok
}

func (a attributes) take(name string) string {
	value := a[name]
	delete(a, name)
	return value
}

func (a attributes) takeBool(name string, fallback bool) (bool, error) {
	value, err := config.CleanSwitch(cmp.Or(a.take(name), strconv.FormatBool(fallback)))
	if err != nil {
		return false, fmt.Errorf("attribute %s: %w", name, err)
	}
	return value == "true", nil
}

func (a attributes) takeSize(name string, allowed config.Sizes) (config.Bytes, error) {
	size, err := allowed.Choose(a.take(name))
	if err != nil {
		return 0, fmt.Errorf("attribute %s: %w", name, err)
	}
	return size, nil
}

func (a attributes) rejectRemaining(volumeKind string) error {
	if len(a) == 0 {
		return nil
	}
	first := slices.Min(slices.Collect(maps.Keys(a)))
	return fmt.Errorf("attribute %.64q is not allowed in %s; remove it", first, volumeKind)
}

// Package claim turns a StorageClass and a claim into a volume. It does no I/O.
//
// The operator writes the class, and a tenant writes the claim. A claim's text reaches only the name of its own
// folder, and the name of a Secret in its own namespace.
package claim

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"mountwarden.invalid/csi-driver/internal/config"
	"mountwarden.invalid/csi-driver/internal/source"
)

// Claim is a PersistentVolumeClaim.
type Claim struct {
	Namespace, Name string
	Annotations     map[string]string
	// VolumeName is the name of its PersistentVolume. No other claim ever has that name.
	VolumeName string
	// Node is the scheduler's choice, or empty.
	Node string
}

// Volume describes a claim's PersistentVolume.
type Volume struct {
	Attributes   map[string]string
	MountOptions []string
	// Folder is the part of the volume's path that is the claim's own.
	Folder string
	// PublishSecret goes to nodes, and ProvisionerSecret does not. Either may be nil.
	PublishSecret, ProvisionerSecret *SecretRef
	// RequireMountPoint applies to the directory that a local Folder is in.
	RequireMountPoint bool
	// IsNodeBound means that only the storage node can mount the volume.
	IsNodeBound bool
}

// Plan validates a class's parameters, and returns the volume that a claim gets.
func Plan(settings *config.Config, parameters map[string]string, mountOptions []string, claim Claim) (volume Volume, err error) {
	attributes := map[string]string{}
	for name, value := range parameters {
		attributes[name] = strings.TrimSpace(value)
	}
	volume = Volume{Attributes: attributes, MountOptions: mountOptions}
	if volume.PublishSecret, volume.ProvisionerSecret, err = takeSecrets(attributes, claim); err != nil {
		return Volume{}, err
	}
	if err := volume.addFolder(settings, claim); err != nil {
		return Volume{}, err
	}
	isLocal := attributes["localPath"] != ""
	if isLocal {
		attributes["storageNode"] = cmp.Or(attributes["storageNode"], claim.Node)
		if attributes["storageNode"] == "" {
			return Volume{}, errors.New("a local claim needs a node; set volumeBindingMode to WaitForFirstConsumer, or add the parameter storageNode")
		}
	}
	if err := source.Validate(settings, volume.parameters()); err != nil {
		return Volume{}, errors.New(strings.ReplaceAll(err.Error(), "volumeAttributes", "the parameters"))
	}
	if err := volume.checkPublishSecret(settings); err != nil {
		return Volume{}, err
	}
	place, err := volume.OwnPlace(settings)
	if err != nil {
		return Volume{}, err
	}
	if isLocal {
		volume.IsNodeBound = attributes["nfs"] == "" && attributes["profile"] == ""
		// The claim's directory is no mount point. If the disk is not mounted, the directory is missing.
		volume.RequireMountPoint = place.requireMountPoint
		attributes["requireMountPoint"] = "false"
	}
	return volume, nil
}

func (v Volume) parameters() source.Parameters {
	return source.Parameters{Attributes: v.Attributes, MountOptions: v.MountOptions}
}

// addFolder appends the claim's folder to each attribute that holds a path.
func (v *Volume) addFolder(settings *config.Config, claim Claim) error {
	bases, err := v.basePaths(settings)
	if err != nil {
		return err
	}
	template := v.Attributes[templateParameter]
	delete(v.Attributes, templateParameter)
	inBase, culprit := "", templateParameter
	for _, name := range slices.Sorted(maps.Keys(v.Attributes)) {
		if !strings.Contains(v.Attributes[name], "${") {
			continue
		}
		if _, isPath := bases[name]; !isPath || len(bases) > 1 {
			return fmt.Errorf("parameter %.64q has a placeholder, but a claim may choose only its folder; put placeholders in %s", name, templateParameter)
		}
		bases[name], inBase = splitAtPlaceholder(bases[name])
		culprit = name + " or " + templateParameter
	}
	if v.Folder, err = renderFolder(inBase, template, claim); err != nil {
		return fmt.Errorf("parameter %s: %w", culprit, err)
	}
	for name, base := range bases {
		if name == "localPath" && !strings.HasPrefix(base, "/") {
			return errors.New("parameter localPath: give an absolute path, such as /var/mnt/kubernetes-local")
		}
		// A deletion would refuse the path.
		if slices.Contains(strings.Split(base, "/"), "..") {
			return fmt.Errorf("parameter %s: has a .. in it; write the folder's own path", name)
		}
		if base != "" {
			base = strings.TrimRight(base, "/") + "/"
		}
		v.Attributes[name] = base + v.Folder
	}
	return nil
}

// basePaths returns the attributes that hold a path, with the class's values.
func (v Volume) basePaths(settings *config.Config) (map[string]string, error) {
	attributes := v.Attributes
	for _, name := range []string{"localDevice", "nodeDirectory", "sidecar"} {
		if attributes[name] != "" {
			return nil, fmt.Errorf("parameter %s cannot give each claim a folder; use profile or localPath", name)
		}
	}
	bases := map[string]string{}
	for _, name := range []string{"localPath", "nfs"} {
		if attributes[name] != "" {
			bases[name] = attributes[name]
		}
	}
	if name := attributes["profile"]; name != "" {
		profile, err := settings.Profile(name)
		if err != nil {
			return nil, err
		}
		attribute := profile.Claims.Attribute
		if attribute == "" {
			return nil, fmt.Errorf("profile %s cannot give each claim a folder; use another, or add the key claims to it", name)
		}
		// Any other mistake in the options is reported with the attributes.
		if options, _ := profile.TranslateOptions(v.MountOptions); options[attribute] != "" {
			return nil, fmt.Errorf("mountOptions cannot hold a class's folder; move it to the parameter %s", attribute)
		}
		bases[attribute] = cmp.Or(attributes[attribute], profile.Attributes[attribute].Default)
	} else if bases["localPath"] == "" {
		return nil, errors.New("the class has no place to make folders in; set the parameter profile, or localPath with or without nfs")
	}
	if len(bases) > 1 && attributes["localPath"] != "" && attributes["storageNode"] == "" {
		return nil, errors.New("parameter storageNode is missing; name the node that has localPath and serves it to the others")
	}
	return bases, nil
}

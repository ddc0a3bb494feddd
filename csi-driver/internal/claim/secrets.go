// The standard parameters that name a class's Secrets.

package claim

import (
	"cmp"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"

	"mountwarden.invalid/csi-driver/internal/config"
	"mountwarden.invalid/csi-driver/internal/source"
)

// SecretRef names a Secret.
type SecretRef struct {
	Namespace, Name string
}

func (s SecretRef) String() string {
	return s.Namespace + "/" + s.Name
}

var (
	// Classes of other drivers have these, for calls that this driver does not need.
	unusedParameter = regexp.MustCompile(`^(fstype|(controller-(publish|expand|modify)|node-(stage|expand))-secret-name(space)?)$`)
	annotation      = regexp.MustCompile(`\$\{pvc\.annotations\['([^']*)'\]\}`)
)

// takeSecrets removes Kubernetes' parameters. Without a Secret of its own, the provisioner uses the daemons'.
func takeSecrets(parameters map[string]string, claim Claim) (publish, provisioner *SecretRef, err error) {
	if publish, err = takeSecret(parameters, "node-publish", claim); err != nil {
		return nil, nil, err
	}
	if provisioner, err = takeSecret(parameters, "provisioner", claim); err != nil {
		return nil, nil, err
	}
	for _, key := range slices.Sorted(maps.Keys(parameters)) {
		if name, isStandard := strings.CutPrefix(key, source.KubernetesPrefix); isStandard {
			if !unusedParameter.MatchString(name) {
				return nil, nil, fmt.Errorf("parameter %.100q is unknown; correct or remove it", key)
			}
			delete(parameters, key)
		}
	}
	return publish, cmp.Or(provisioner, publish), nil
}

func takeSecret(parameters map[string]string, use string, claim Claim) (*SecretRef, error) {
	key := source.KubernetesPrefix + use + "-secret-name"
	name, namespace := trimPlaceholders(parameters[key]), trimPlaceholders(parameters[key+"space"])
	delete(parameters, key)
	delete(parameters, key+"space")
	if name == "" && namespace == "" {
		return nil, nil
	}
	if name == "" || namespace == "" {
		return nil, fmt.Errorf("parameters %s and %sspace go together; give both", key, key)
	}
	isChosen := func(template string) bool {
		return strings.Contains(template, claimName) || annotation.MatchString(template)
	}
	if isChosen(namespace) || isChosen(name) && namespace != claimNamespace {
		return nil, fmt.Errorf("parameter %s would let a claim choose another tenant's Secret; set %sspace to %s", key, key, claimNamespace)
	}

	values := map[string]string{claimNamespace: claim.Namespace, claimName: claim.Name, volumeName: claim.VolumeName}
	for _, found := range annotation.FindAllStringSubmatch(name, -1) {
		if values[found[0]] = strings.TrimSpace(claim.Annotations[found[1]]); values[found[0]] == "" {
			return nil, fmt.Errorf("the claim lacks the annotation %.100q; add it, with the name of a Secret", found[1])
		}
	}
	var secret SecretRef
	var err error
	if secret.Name, err = expand(name, values); err != nil {
		return nil, fmt.Errorf("parameter %s: %w", key, err)
	}
	if secret.Namespace, err = expand(namespace, values); err != nil {
		return nil, fmt.Errorf("parameter %sspace: %w", key, err)
	}
	if len(validation.IsDNS1123Subdomain(secret.Name)) > 0 || len(validation.IsDNS1123Label(secret.Namespace)) > 0 {
		return nil, fmt.Errorf("parameter %s: no Secret can be called %.100q; use lower-case letters, digits and dashes", key, secret)
	}
	return &secret, nil
}

// checkPublishSecret fails if the claim would be bound, and its daemon could not start.
func (v Volume) checkPublishSecret(settings *config.Config) error {
	// No node has an empty name, so this is the remote side of a volume that has two.
	from, _ := source.ForNode(settings, v.parameters(), "")
	daemon, _ := from.(source.Daemon)
	for _, secret := range daemon.Profile.Secrets {
		if v.PublishSecret == nil && secret.IsRequired(daemon.Values) {
			return fmt.Errorf("profile %s needs a Secret; add the parameters %[2]s and %[2]sspace",
				daemon.ProfileName, source.KubernetesPrefix+"node-publish-secret-name")
		}
	}
	return nil
}

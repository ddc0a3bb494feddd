// The template that names a claim's folder.

package claim

import (
	"errors"
	"fmt"
	"regexp"
	"strings"
)

const (
	templateParameter = "pathTemplate"
	defaultTemplate   = "${pvc.namespace}/${pvc.name}-${pv.name}"

	claimNamespace = "${pvc.namespace}"
	claimName      = "${pvc.name}"
	volumeName     = "${pv.name}"

	maxTemplateBytes = 512
	// File systems allow no longer name, and a store's keys become file names in a daemon's cache.
	maxNameBytes = 255
	// With the volume's name beside it, a claim's name is only for people to read.
	shortClaimNameBytes = 128
)

var (
	placeholder = regexp.MustCompile(`\$\{[^{}]*\}`)
	// The folder must read the same in a path, a key and an nfs:// URL.
	plainFolder = regexp.MustCompile(`^[\pL\pM\pN _/.@+=-]*$`)
	// With only a dash between them, the namespace a-b and the claim c would read like a and b-c. No name has / or _.
	namesApart = regexp.MustCompile(`\$\{pvc\.namespace\}.*[/_].*\$\{pvc\.name\}|\$\{pvc\.name\}.*[/_].*\$\{pvc\.namespace\}`)
)

// splitAtPlaceholder splits a path before the first folder that has a placeholder.
func splitAtPlaceholder(path string) (fixed, template string) {
	start := strings.LastIndex(path[:strings.Index(path, "${")], "/") + 1
	return path[:start], path[start:]
}

// renderFolder returns a relative path that no other claim gets from the same template. inBase is the part of the
// template that the class has in its prefix or path.
func renderFolder(inBase, template string, claim Claim) (string, error) {
	if len(inBase)+len(template) > maxTemplateBytes {
		return "", fmt.Errorf("is longer than %d bytes", maxTemplateBytes)
	}
	inBase, template = trimPlaceholders(inBase), trimPlaceholders(template)
	if template == "" && !strings.Contains(inBase, volumeName) && !strings.Contains(inBase, claimName) {
		template = defaultTemplate
	}
	template = inBase + "/" + template
	values := map[string]string{claimNamespace: claim.Namespace, claimName: claim.Name, volumeName: claim.VolumeName}
	isUnique := strings.Contains(template, volumeName)
	if isUnique {
		values[claimName] = claim.Name[:min(len(claim.Name), shortClaimNameBytes)]
	}
	folder, err := expand(template, values)
	switch {
	case err != nil:
		return "", err
	case !plainFolder.MatchString(folder):
		return "", errors.New("use only letters, digits, spaces, _/.@+=- and placeholders, as in " + defaultTemplate)
	case !isUnique && !namesApart.MatchString(template):
		return "", errors.New("two claims could get the same folder; add ${pv.name}, or write ${pvc.namespace}/${pvc.name}")
	}
	var names []string
	for name := range strings.SplitSeq(folder, "/") {
		switch name = strings.TrimSpace(name); {
		case name == "..":
			return "", errors.New("has a .. in it; a claim's folder must be below the class's own")
		case len(name) > maxNameBytes:
			return "", fmt.Errorf("gives a name of more than %d bytes; give the claim a shorter name", maxNameBytes)
		case name != "" && name != ".":
			names = append(names, name)
		}
	}
	return strings.Join(names, "/"), nil
}

// trimPlaceholders turns "${ pv.name }" into "${pv.name}".
func trimPlaceholders(template string) string {
	return placeholder.ReplaceAllStringFunc(template, func(found string) string {
		return "${" + strings.TrimSpace(found[2:len(found)-1]) + "}"
	})
}

// expand replaces each placeholder once, so a value is never read as a template.
func expand(template string, values map[string]string) (text string, err error) {
	text = placeholder.ReplaceAllStringFunc(template, func(found string) string {
		value, isKnown := values[found]
		if !isKnown {
			err = fmt.Errorf("%.80s is not allowed here; use %s, %s or %s", found, claimNamespace, claimName, volumeName)
		}
		return value
	})
	return text, err
}

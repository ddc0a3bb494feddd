// The nodes that a volume may be used on.

package provisioner

import (
	"slices"

	v1 "k8s.io/api/core/v1"
)

func onlyHost(hostname string) []v1.TopologySelectorTerm {
	return []v1.TopologySelectorTerm{{
		MatchLabelExpressions: []v1.TopologySelectorLabelRequirement{{Key: v1.LabelHostname, Values: []string{hostname}}},
	}}
}

// nodeAffinity returns nil if there are no terms, which allows every node.
func nodeAffinity(terms []v1.TopologySelectorTerm) *v1.VolumeNodeAffinity {
	if len(terms) == 0 {
		return nil
	}
	selector := &v1.NodeSelector{}
	for _, term := range terms {
		var all []v1.NodeSelectorRequirement
		for _, label := range term.MatchLabelExpressions {
			all = append(all, v1.NodeSelectorRequirement{Key: label.Key, Operator: v1.NodeSelectorOpIn, Values: label.Values})
		}
		selector.NodeSelectorTerms = append(selector.NodeSelectorTerms, v1.NodeSelectorTerm{MatchExpressions: all})
	}
	return &v1.VolumeNodeAffinity{Required: selector}
}

func isAllowed(node *v1.Node, terms []v1.TopologySelectorTerm) bool {
	lacks := func(label v1.TopologySelectorLabelRequirement) bool {
		value, has := node.Labels[label.Key]
		return !has || !slices.Contains(label.Values, value)
	}
	matches := func(term v1.TopologySelectorTerm) bool {
		return !slices.ContainsFunc(term.MatchLabelExpressions, lacks)
	}
	return len(terms) == 0 || slices.ContainsFunc(terms, matches)
}

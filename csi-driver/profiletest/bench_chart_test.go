//go:build guest

// The benchmark's chart, as SVG.

package profiletest

import (
	"fmt"
	"strings"
)

type bar struct {
	name    string
	seconds float64
}

type panel struct {
	title string
	bars  []bar
}

// chart draws all bars to one scale.
func chart(panels []panel) string {
	const line, width = 22, 400
	var longest float64
	for _, p := range panels {
		for _, b := range p.bars {
			longest = max(longest, b.seconds)
		}
	}
	var shapes strings.Builder
	y := 0
	for _, p := range panels {
		y += line + 10
		fmt.Fprintf(&shapes, `<text x="10" y="%d" font-weight="bold">%s</text>`+"\n", y, p.title)
		for _, b := range p.bars {
			y += line
			length, color := int(b.seconds/longest*width), map[bool]string{true: "#2b7a78", false: "#999999"}[b.name == ours.name]
			fmt.Fprintf(&shapes, `<text x="10" y="%d">%s</text><rect x="170" y="%d" width="%d" height="16" fill="%s"/><text x="%d" y="%[1]d">%.1[7]f s</text>`+"\n",
				y, b.name, y-13, length, color, 176+length, b.seconds)
		}
	}
	return fmt.Sprintf(`<svg xmlns="http://www.w3.org/2000/svg" width="640" height="%d" font-family="sans-serif" font-size="13">
<rect width="640" height="%[1]d" fill="white"/>
%s</svg>
`, y+line, shapes.String())
}

package main

import (
	"fmt"
	"path"
	"strings"
	"text/template"
)

// format is the language of a document.
type format int

const (
	formatConfig format = iota // HCL 2
	formatJob                  // HCL 2, whose strings Nomad interpolates a second time
	formatPolicy               // HCL 1
	formatUnit
	formatAlerts
	formatScript // a shell script with JSON in single quotes
)

// admits refuses what the format has no dependable way to escape.
func (f format) admits(value string) error {
	var refused []string
	switch f {
	case formatJob, formatPolicy:
		refused = []string{"${"}
	case formatUnit:
		// systemd refuses the first three in a program's path, and each directive reads them in its own way.
		refused = []string{`"`, `'`, `\`, "$"}
	case formatScript:
		refused = []string{`"`, `'`, `\`}
	case formatConfig, formatAlerts:
	}
	for _, text := range refused {
		if strings.Contains(value, text) {
			return fmt.Errorf("this kind of file cannot hold %s; choose a value without it", text)
		}
	}
	return nil
}

func templateFuncs() template.FuncMap {
	return template.FuncMap{
		"hcl": hclString, "hclList": hclList, "hcl1": quoted,
		"unit": unitValue, "unitWord": unitWord,
		"dir": path.Dir, "under": under, "trimSuffix": strings.TrimSuffix,
		"vaultRules": vaultRules, "shellQuoted": strings.NewReplacer(`"`, `\"`).Replace,
	}
}

// quoted is for text without control characters.
func quoted(text string) string {
	return `"` + strings.NewReplacer(`\`, `\\`, `"`, `\"`).Replace(text) + `"`
}

func hclString(text string) string {
	return strings.NewReplacer("${", "$${", "%{", "%%{").Replace(quoted(text))
}

func hclList(items []string) string {
	escaped := make([]string, len(items))
	for i, item := range items {
		escaped[i] = hclString(item)
	}
	return "[" + strings.Join(escaped, ", ") + "]"
}

// unitValue is for a directive that takes the whole rest of its line.
func unitValue(text string) string { return strings.ReplaceAll(text, "%", "%%") }

// unitWord is for a directive that splits its line into words.
func unitWord(text string) string {
	if strings.Contains(text, " ") {
		return `"` + unitValue(text) + `"`
	}
	return unitValue(text)
}

// under returns the part of file below dir, or "" if it is elsewhere.
func under(dir, file string) string {
	if rest, ok := strings.CutPrefix(file, dir+"/"); ok {
		return rest
	}
	return ""
}
